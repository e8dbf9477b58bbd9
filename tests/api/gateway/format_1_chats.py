"""The chats of `format-1-chats.tar.xz`, a store that the gateway of commit 763ad1d recorded.

Each was sent through that gateway in order, with its key as its conversation's name.
"""

SYSTEM = {"role": "system", "content": "It is noon."}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
PARTS = [{"type": "text", "text": "My dog is Rex"}, {"type": "text", "value": "Lisbon"}, IMAGE]
FUNCTION = {"name": "weather", "arguments": '{"city":"Z\\u00fcrich"}'}
CALLS = [{"id": "call1", "type": "function", "function": FUNCTION}]
USE = {"type": "tool_use", "id": "use1", "name": "clock", "input": {"zone": "CET"}}
RESULT = {"type": "tool_result", "tool_use_id": "use1", "content": "Twelve."}


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


CHATS = {
    "parts": [
        ([SYSTEM, said("user", PARTS)], said("assistant", "Noted.")),
        ([said("user", "Go on.")], said("assistant", "Rex barks.")),
    ],
    "calls": [
        ([SYSTEM, said("user", "Weather?")], said("assistant", None, tool_calls=CALLS)),
        ([said("tool", {"sky": "clear"}, tool_call_id="call1")], said("assistant", "Clear.")),
    ],
    "blocks": [
        (
            [SYSTEM, said("user", "Time?"), said("assistant", [USE]), said("user", [RESULT])],
            said("assistant", "Noon."),
        ),
    ],
    "passes": [
        ([SYSTEM, said("user", PARTS[:2])], said("assistant", "The draft is rough.")),
        ([said("user", "Check it.")], said("assistant", "The final is smooth.")),
    ],
}
"""Each exchange's new messages and its reply. Those of `passes` share an `X-Manifold-Reply`."""


def history(name, exchanges=None):
    return [message for new, reply in CHATS[name][:exchanges] for message in (*new, reply)]
