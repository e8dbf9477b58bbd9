-- A step in SQL; it has semicolons in a comment, a string and a trigger.
CREATE TABLE token_runs (tokens BLOB PRIMARY KEY, note TEXT NOT NULL DEFAULT 'a; b');
INSERT INTO token_runs (tokens) SELECT DISTINCT tokens FROM turns WHERE tokens IS NOT NULL;

CREATE TRIGGER store_tokens_once AFTER INSERT ON turns WHEN new.tokens IS NOT NULL
BEGIN
    INSERT OR IGNORE INTO token_runs (tokens) VALUES (new.tokens);
END;
-- It ends in a comment.
