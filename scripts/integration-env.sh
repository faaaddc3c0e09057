#!/bin/sh
# Makes .venv-integration: the heavy frameworks, laid over the development environment in .venv.
set -eu

site() { "$1/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }

.venv/bin/python -m venv --without-pip .venv-integration
echo "import site; site.addsitedir('$(site .venv)')" >"$(site .venv-integration)/development.pth"
DS_BUILD_OPS=0 DS_ACCELERATOR=cpu .venv/bin/uv pip install --quiet --python .venv-integration/bin/python \
    --no-deps --requirement integration/requirements.txt

if command -v micromamba >/dev/null && [ ! -d .venv-integration/llama.cpp ]; then
    micromamba create --quiet --yes --prefix "$PWD/.venv-integration/llama.cpp" --channel conda-forge 'llama.cpp=*=cpu*'
fi
