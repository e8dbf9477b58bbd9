import pytest

pytest.register_assert_rewrite("tests.vllm_plugin.live.oracles")

# These need a real vLLM. `make test-vllm` installs one and names the folder.
collect_ignore = ["live"]
