"""Getting States, names and turns into the store. `pipeline` runs four steps in a line:

1. `find` lists and reads files, on disk or through `s3`.
2. `decode` turns each file into drafts of States, with no lock held.
3. `check` compares the drafts with the store, and picks those that are new.
4. `write` stores them. It hands alias files to `aliases`, and transcripts to `transcripts`.

`watch` repeats the line, `uploads` runs its first step on a client, and `ray_cluster` runs its
heavy parts on workers. `manual_edits` adds, renames and removes States without any file.
"""
