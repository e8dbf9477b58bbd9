"""Text search, and recall: from a query to States, their evidence and their mount plans.

Start at `retriever` for recall, and at `text_search` for the search of turns.
"""
