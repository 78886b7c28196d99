scorers:
  helpful: {type: model, model: fitted, dtype: float32, parallel: {tp: 1}, clip: [-50, 50]}
  brief: {type: python, function: "mine.py:brevity", run_in: caller}
columns: {prompt: task}
