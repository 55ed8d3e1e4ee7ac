"""GSM8K and MATH: data sets whose columns, prompt and reward are known."""

from rollout.environment_config import DatasetConfig, PromptField, PromptTemplate, Reward


class Gsm8kConfig(DatasetConfig):
    type: str = "gsm8k"
    prompt_template: PromptTemplate = "{question}\nThink step by step and end with the number."


class MathConfig(DatasetConfig):
    type: str = "math"
    prompt_field: PromptField = "problem"
    prompt_template: PromptTemplate = "{problem}\nThink step by step and put the final answer in \\boxed{}."
    reward: Reward = "math"
