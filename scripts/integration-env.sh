#!/bin/sh
# Makes .venv-integration: the heavy frameworks, laid over the development environment in .venv.
set -eu

site() { "$1/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }

.venv/bin/python -m venv --without-pip .venv-integration
echo "import site; site.addsitedir('$(site .venv)')" >"$(site .venv-integration)/development.pth"
DS_BUILD_OPS=0 DS_ACCELERATOR=cpu .venv/bin/uv pip install --quiet --python .venv-integration/bin/python \
    --no-deps --requirement integration/requirements.txt

# Apart from the rest, since torch, DeepSpeed and Megatron look for a GPU wherever they find Triton.
if [ "$(uname)" = Linux ]; then
    .venv/bin/uv pip install --quiet --python .venv-integration/bin/python --no-deps \
        --target .venv-integration/triton triton==3.7.1
fi

if command -v micromamba >/dev/null && [ ! -d .venv-integration/llama.cpp ]; then
    micromamba create --quiet --yes --prefix "$PWD/.venv-integration/llama.cpp" --channel conda-forge 'llama.cpp=*=cpu*'
fi
