-- Triggers, rules and foreign-key actions already took effect on the publisher and must not fire again on apply
-- @setup
CREATE TABLE clubs (id int PRIMARY KEY, edits int DEFAULT 0);
CREATE TABLE players (id int PRIMARY KEY, club int REFERENCES clubs ON DELETE CASCADE ON UPDATE CASCADE);
CREATE TABLE trail (what text);
CREATE FUNCTION leave_trail() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
  NEW.edits := NEW.edits + 1;
  INSERT INTO public.trail VALUES (TG_NAME || ' ' || TG_OP || ' ' || NEW.id);
  RETURN NEW;
END $$;
CREATE TRIGGER watch BEFORE INSERT OR UPDATE ON clubs FOR EACH ROW EXECUTE FUNCTION leave_trail();
CREATE RULE signing AS ON INSERT TO players DO ALSO INSERT INTO trail VALUES ('signed ' || NEW.id);
INSERT INTO clubs (id) VALUES (1), (2), (3);
INSERT INTO players VALUES (1, 1), (2, 2), (3, 3);
-- @changes
UPDATE clubs SET id = 10 WHERE id = 1;
DELETE FROM clubs WHERE id = 2;
INSERT INTO players VALUES (4, 3);
UPDATE clubs SET edits = 100 WHERE id = 3;
INSERT INTO clubs (id) VALUES (4);
