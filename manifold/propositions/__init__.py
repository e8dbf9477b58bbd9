"""Extract propositions from the text of turns, and index both for text search.

Start at `extractor` for the rules, and at `stored` for what a store does with them.
"""
