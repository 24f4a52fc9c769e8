-- Stored generated columns must survive the first copy and apply, also as the key
-- @setup
CREATE TABLE plots (id int PRIMARY KEY, w int, area int GENERATED ALWAYS AS (w * h) STORED, h int);
INSERT INTO plots (id, w, h) VALUES (1, 2, 3), (2, 4, 5), (3, NULL, 6);
CREATE TABLE tags (label text, slug text GENERATED ALWAYS AS (lower(label)) STORED PRIMARY KEY, uses int);
INSERT INTO tags (label, uses) VALUES ('Red', 1), ('Blue', 1), ('Grey', 1);
-- @changes
INSERT INTO plots (id, w, h) VALUES (4, 7, 8);
UPDATE plots SET w = 10 WHERE id = 3;
UPDATE tags SET uses = 2 WHERE slug = 'red';
UPDATE tags SET label = 'Navy' WHERE slug = 'blue';
DELETE FROM tags WHERE slug = 'grey';
