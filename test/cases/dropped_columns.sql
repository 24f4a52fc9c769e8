-- Dropped columns make column numbers differ between the two sides; values must go by name
-- @setup
CREATE TABLE boats (gone1 text, id int PRIMARY KEY, gone2 int, name text, port text, gone3 date);
INSERT INTO boats VALUES ('x', 1, 0, 'Gull', 'east', '2020-01-01'), ('y', 2, 0, 'Tern', 'west', '2020-01-02'),
  ('z', 3, 0, 'Skua', 'west', NULL);
ALTER TABLE boats DROP gone1, DROP gone2, DROP gone3;
-- @changes
INSERT INTO boats VALUES (4, 'Auk', 'north');
DELETE FROM boats WHERE id = 3;
UPDATE boats SET name = 'Big Gull' WHERE id = 1;
