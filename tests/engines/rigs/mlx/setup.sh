#!/bin/sh
# Install mlx-lm with MLX's CPU build (Linux, glibc 2.35 or later) and a weightless model folder in DIR.
# Usage: setup.sh DIR [VERSION]     VERSION is an mlx-lm release (default 0.32.2)
set -eu
dir=${1:?usage: setup.sh DIR [VERSION]}
version=${2:-0.32.2}
here=$(dirname "$0")

python3 -m venv "$dir"
"$dir/bin/pip" install -q --disable-pip-version-check "mlx-lm==$version" "mlx[cpu]==0.32.5" \
    transformers==5.27.1 tokenizers==0.23.3 huggingface_hub==2.8.0 Jinja2==3.1.6 numpy==2.4.6 \
    protobuf==7.37.1 PyYAML==6.0.5 sentencepiece==0.2.3 tiktoken==0.14.0
"$dir/bin/python" "$here/../common/vocab.py" "$dir"
"$dir/bin/python" "$here/../dynamo/stub_model.py" "$dir"
