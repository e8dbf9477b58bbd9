"""Text search, and recall: from a query to States, their evidence and their mount plans.

Start at `memories` for the sentences that answer a message, at `retriever` for the States that they
lead to, and at `text_search` for the search of turns.
"""
