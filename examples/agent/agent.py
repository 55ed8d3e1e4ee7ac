"""An ordinary tool-calling agent. It knows nothing of training."""

import openai

STOCK = {"bolts": 412, "nuts": 87, "washers": 1350, "screws": 96, "rivets": 240, "hinges": 18, "clips": 73, "pins": 505}
COUNT_STOCK = {
    "type": "function",
    "function": {
        "name": "count_stock",
        "description": "How many of an item are in the warehouse.",
        "parameters": {"type": "object", "properties": {"item": {"type": "string"}}, "required": ["item"]},
    },
}


def count_stock(arguments: str) -> str:
    return next((str(count) for item, count in STOCK.items() if item in arguments.lower()), "No such item.")


async def run(row: dict, client: openai.AsyncOpenAI) -> float:
    messages = [{"role": "user", "content": row["question"]}]
    for _ in range(4):
        response = await client.chat.completions.create(model="policy", messages=messages, tools=[COUNT_STOCK])
        reply = response.choices[0].message
        if not reply.tool_calls:
            words = (reply.content or "").replace(",", "").split()
            numbers = [word.strip("*.!") for word in words if word.strip("*.!").isdigit()]
            return float(numbers[-1:] == [row["answer"]])
        messages.append(reply)
        for call in reply.tool_calls:
            messages.append({"role": "tool", "tool_call_id": call.id, "content": count_stock(call.function.arguments)})
    return 0.0
