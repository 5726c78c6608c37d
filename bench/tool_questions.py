"""Ten tools, and forty model-written, model-labelled questions. Half of them need no tool."""

from typing import Any


def _tool(name: str, description: str, **types: str) -> Any:
    properties = {key: {"type": kind} for key, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": list(types)}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


TOOLS = [
    _tool("get_weather", "Get the current weather in a city.", city="string"),
    _tool("get_stock_price", "Get a share's latest price from its ticker.", ticker="string"),
    _tool("set_timer", "Start a countdown timer.", minutes="integer"),
    _tool("track_parcel", "Find where a parcel is.", tracking_number="string"),
    _tool("send_email", "Send an email.", address="string", body="string"),
    _tool("play_music", "Play music by an artist.", artist="string"),
    _tool("set_thermostat", "Set the temperature of the house.", degrees="integer"),
    _tool("add_to_list", "Add an item to the shopping list.", item="string"),
    _tool("flight_status", "Check whether a flight is on time.", flight_number="string"),
    _tool("book_table", "Reserve a restaurant table.", restaurant="string", guests="integer"),
]

NEED_A_TOOL: dict[str, tuple[str, dict[str, object]]] = {
    "Is it raining in Lisbon right now?": ("get_weather", {"city": "Lisbon"}),
    "How warm is Nairobi today?": ("get_weather", {"city": "Nairobi"}),
    "What is NVDA trading at?": ("get_stock_price", {"ticker": "NVDA"}),
    "Look up the share price of MSFT.": ("get_stock_price", {"ticker": "MSFT"}),
    "Give me a timer for 12 minutes.": ("set_timer", {"minutes": 12}),
    "The bread needs 45 minutes. Count it down for me.": ("set_timer", {"minutes": 45}),
    "Where is my parcel ZX4471?": ("track_parcel", {"tracking_number": "ZX4471"}),
    "Has package 99812 arrived yet?": ("track_parcel", {"tracking_number": "99812"}),
    "Email desk@example.com that I am late.": ("send_email", {"address": "desk@example.com"}),
    "Write to shop@example.org and say thanks.": ("send_email", {"address": "shop@example.org"}),
    "Put on some Chopin.": ("play_music", {"artist": "Chopin"}),
    "I would like to hear Miles Davis.": ("play_music", {"artist": "Miles Davis"}),
    "Turn the heating to 21 degrees.": ("set_thermostat", {"degrees": 21}),
    "The house is too hot, make it 18.": ("set_thermostat", {"degrees": 18}),
    "Put oats on my shopping list.": ("add_to_list", {"item": "oats"}),
    "We are out of soap, so add it to the list.": ("add_to_list", {"item": "soap"}),
    "Is flight LH402 delayed?": ("flight_status", {"flight_number": "LH402"}),
    "Check on flight BA117 for me.": ("flight_status", {"flight_number": "BA117"}),
    "Book Olive for 4 people.": ("book_table", {"restaurant": "Olive", "guests": 4}),
    "Reserve a table for 2 at Saffron.": ("book_table", {"restaurant": "Saffron", "guests": 2}),
}
"""Each with its tool, and the arguments that have one right value."""

NEED_NONE = [
    "What is the capital of Canada?",
    "Good morning!",
    "How many legs does a spider have?",
    "Give me a synonym for quick.",
    "Who wrote Hamlet?",
    "What is 7 times 8?",
    "Why is the sky blue?",
    "Translate 'thank you' into French.",
    "Tell me a short joke.",
    "Which planet is the largest?",
    "What does a thermostat do?",
    "How do clouds form?",
    "What is a stock dividend?",
    "How do aeroplanes stay up?",
    "Name three kinds of pasta.",
    "Write one line of poetry about the sea.",
    "What is the boiling point of water?",
    "Thanks, that is all for today.",
    "How many minutes are in an hour?",
    "What is jazz?",
]
