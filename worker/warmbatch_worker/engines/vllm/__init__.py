"""vLLM and vllm-gaudi as a back end. They get token ids, and text stays ours."""
