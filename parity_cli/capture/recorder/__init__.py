"""The Recorder. Each rank surveys what it holds, and the first rank joins the parts and writes."""
