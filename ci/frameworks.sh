#!/usr/bin/env bash
# Runs the agent frameworks and lm-eval against a real server. They get an environment of their own.
set -euo pipefail
cd "$(dirname "$0")/.."
venv=.venv-frameworks

sh ci/venv.sh python "$venv"
"$venv/bin/pip" install --quiet openai-agents langchain langchain-openai 'pydantic-ai-slim[openai]' 'lm-eval[api,hf]'
"$venv/bin/python" -m pytest -q -p no:cacheprovider -m frameworks tests/frameworks "$@"
