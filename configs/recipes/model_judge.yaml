# A reward model and a judge. Start any OpenAI-compatible server on port 8000 first, such as
#   vllm serve Qwen/Qwen2.5-7B-Instruct --host 127.0.0.1 --served-model-name judge
#   mindspeed-reward score configs/recipes/model_judge.jsonl -c configs/recipes/model_judge.yaml
scorers:
  preferred:
    type: model
    # The demo runs anywhere, but is not for training. Name a real one, such as Skywork/Skywork-Reward-V2-Qwen3-8B.
    model: builtin:demo
    clip: [-5, 5]
    weight: 0.1
  rated:
    type: judge
    base_url: http://127.0.0.1:8000/v1
    model: judge
    rubric: Does the response do what the prompt asks, with no false statement? Its length alone counts for nothing.
    # Ride out a few failures, and stop if the judge is down.
    on_error: group_mean
    max_failure_rate: 0.05
