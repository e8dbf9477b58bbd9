-- A step in SQL; it has semicolons in a comment, a string and a trigger.
CREATE TABLE token_runs (tokens BLOB PRIMARY KEY, note TEXT NOT NULL DEFAULT 'a; b');
INSERT INTO token_runs (tokens) SELECT DISTINCT token_root FROM turns WHERE token_root IS NOT NULL;

CREATE TRIGGER store_tokens_once AFTER INSERT ON turns WHEN new.token_root IS NOT NULL
BEGIN
    INSERT OR IGNORE INTO token_runs (tokens) VALUES (new.token_root);
END;
-- It ends in a comment.
