# Fluent Chinese that does not ramble. Start any OpenAI-compatible server on port 8000 first, such as
#   vllm serve Qwen/Qwen2.5-7B-Instruct --host 127.0.0.1 --served-model-name judge
#   mindspeed-reward score configs/recipes/chinese.jsonl -c configs/recipes/chinese.yaml
scorers:
  fluent:
    type: perplexity
    # Small enough for a laptop. For training, name one that knows Chinese well, such as Qwen/Qwen2.5-7B-Instruct.
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    # Lower is better, and there is no upper bound.
    weight: -0.01
    clip: [1, 50]
  rated:
    type: judge
    base_url: http://127.0.0.1:8000/v1
    model: judge
    rubric: 回答是否准确、切题、通顺？篇幅长短本身不影响评分。
    on_error: group_mean
    max_failure_rate: 0.05
  # Perplexity alone favours a response that repeats itself.
  repeats: {type: repetition, n: 4}
  overlong: {type: length, unit: characters, max_length: 600, buffer: 200, weight: 0.5}
  chinese: {type: language_ratio, script: chinese, weight: 0.5}
