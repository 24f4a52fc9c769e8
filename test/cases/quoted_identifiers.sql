-- Names with quotes, dots, capitals, newlines, keywords or full length must work in the copy and in apply
-- @setup
CREATE SCHEMA "Back.Office";
CREATE TABLE "Back.Office"."say ""when""" ("order" int PRIMARY KEY, "a,b" text, "100%s" text, "$1" int, "Ñ" int, "two
lines" text);
INSERT INTO "Back.Office"."say ""when""" VALUES (1, 'a', 'b', 1, 1, 'c'), (2, 'd', 'e', 2, 2, 'f');
CREATE TABLE "Ledger" (t int PRIMARY KEY, excluded int, "ID" int, id int);
CREATE TABLE ledger (s int PRIMARY KEY, old int, new int);
CREATE TABLE a_name_that_fills_every_one_of_the_sixty_three_bytes_allowed_01 (id int PRIMARY KEY);
CREATE TABLE a_name_that_fills_every_one_of_the_sixty_three_bytes_allowed_02 (id int PRIMARY KEY);
-- @changes
UPDATE "Back.Office"."say ""when""" SET "a,b" = 'changed', "$1" = 9 WHERE "order" = 1;
DELETE FROM "Back.Office"."say ""when""" WHERE "order" = 2;
INSERT INTO "Back.Office"."say ""when""" ("order") VALUES (3);
INSERT INTO "Ledger" VALUES (1, 2, 3, 4);
INSERT INTO ledger VALUES (5, 6, 7);
UPDATE "Ledger" SET "ID" = 30;
INSERT INTO a_name_that_fills_every_one_of_the_sixty_three_bytes_allowed_01 VALUES (1);
INSERT INTO a_name_that_fills_every_one_of_the_sixty_three_bytes_allowed_02 VALUES (2);
