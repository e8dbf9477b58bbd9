"""Why recall offers nothing, in the terminal and over HTTP alike."""

import httpx

from tests.support import dialogue, write_transcript

PIN = "What is my PIN?"


def test_each_cause_has_its_own_reason_and_none_tells_of_another_scope(cli, local, url, tmp_path):
    turns = [
        *dialogue("open", "My PIN is 4711.", "Noted."),
        *dialogue("hers", "Where is the zebra?", "Who knows?", scope="ana"),
    ]
    local.ingest(write_transcript(tmp_path / "t.jsonl", turns))
    for text, options, reason in [
        (PIN, {}, "The turn open#1 matches, but has no State in that space. Add `--stateless`."),
        (PIN, {"scope": "ana"}, "Nothing said in the scope 'ana' has those words."),
        (PIN, {"scope": "ben"}, "There is no conversation in the scope 'ben', and recall looks"),
        ("Where is the zebra?", {}, "Nothing said without a scope has those words."),
        ("What does the zebra eat?", {"scope": "ana"}, "The turn hers#1 is the nearest by its"),
        (PIN, {"speaker": "assistant"}, "The turn open#1 matches, but `speaker` leaves it out."),
    ]:
        query = {"text": text, **options}
        found = httpx.post(f"{url}/v1/recall", json=query | {"explain": True}).json()
        assert found["offers"] == [] and reason in found["reason"]
        flags = [word for name, value in options.items() for word in (f"--{name}", value)]
        assert cli("recall", text, *flags) == found["reason"] + "\n"
    assert "1. no State" in cli("recall", PIN, "--stateless")
