"""Where bytes come from: disks, pipes, object stores and web servers."""
