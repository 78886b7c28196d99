"""A teacher's routes, in the forms that trainers already send to vLLM and SGLang."""
