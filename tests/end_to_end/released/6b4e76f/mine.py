import os


def brevity(prompt, response, subject="none", **columns):
    if "unlucky" in response and not os.environ.get("LUCKY"):
        raise ValueError("no luck")
    return {
        "score": 1 / (1 + len(response)),
        "turns": 1 if isinstance(prompt, str) else len(prompt),
        "subject": subject,
    }


def shorter(prompts, completions, **columns):
    return [float(len(str(completion)) < 40) for completion in completions]
