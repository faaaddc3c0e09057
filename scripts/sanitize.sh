#!/bin/sh
# Run the tests of the C kernels under AddressSanitizer and UBSan. Needs Linux and GCC.
# It builds in a copy, so the checkout's own extensions stay as they are.
set -eu
cd "$(dirname "$0")/.."
python=$(${PYTHON:-python} -c 'import sys; print(sys.executable)')
copy=$(mktemp -d)
trap 'rm -rf "$copy"' EXIT
cp -R parity_cli tests "$copy"
cp pyproject.toml setup.py README.md "$copy"
cd "$copy"
rm -f parity_cli/numerics/*.so

sanitizers="-fsanitize=address,undefined -fno-sanitize-recover=all"
CC=gcc CFLAGS="$sanitizers -g -fno-wrapv -Wall -Wextra -Werror" LDFLAGS="$sanitizers" \
    "$python" setup.py --quiet build_ext --inplace

LD_PRELOAD="$(gcc -print-file-name=libasan.so) $(gcc -print-file-name=libstdc++.so)"
# Python frees little at exit, and its own allocator would hide overruns of small buffers.
export LD_PRELOAD ASAN_OPTIONS=detect_leaks=0 PYTHONMALLOC=malloc PYTHONPATH="$copy"
unset PARITY_KERNEL
# The build is optional, so make sure that the tests will not quietly use NumPy.
"$python" -c 'import os, parity_cli.numerics._checksum, parity_cli.numerics._sketch, parity_cli.numerics._kernel as k; assert os.path.samefile(os.path.dirname(k.__file__), "parity_cli/numerics")'
"$python" -m pytest -q -p no:cacheprovider tests/tensors/test_kernel.py tests/tensors/test_engine.py tests/tensors/test_many_small.py \
    tests/formats/test_wide.py tests/recorder/test_survey.py "$@"
