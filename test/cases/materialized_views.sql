-- Refreshing a materialized view emits row changes that must not be applied as table rows
-- @setup
CREATE TABLE votes (id int PRIMARY KEY, choice text);
INSERT INTO votes VALUES (1, 'tea'), (2, 'tea'), (3, 'cocoa');
CREATE MATERIALIZED VIEW standings AS SELECT choice, count(*) AS n FROM votes GROUP BY choice;
CREATE UNIQUE INDEX ON standings (choice);
-- @changes
INSERT INTO votes VALUES (4, 'milk');
DELETE FROM votes WHERE id = 3;
REFRESH MATERIALIZED VIEW CONCURRENTLY standings;
REFRESH MATERIALIZED VIEW standings;
INSERT INTO votes VALUES (5, 'after the view');
