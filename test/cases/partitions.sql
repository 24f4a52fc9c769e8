-- Partitions with their own column order or identity, and rows that move between them
-- @setup
CREATE TABLE meters (id int, zone int, kwh int, PRIMARY KEY (id, zone)) PARTITION BY LIST (zone);
CREATE TABLE meters_1 PARTITION OF meters FOR VALUES IN (1);
CREATE TABLE meters_2 (kwh int, junk text, zone int NOT NULL, id int NOT NULL);
ALTER TABLE meters_2 DROP junk;
ALTER TABLE meters ATTACH PARTITION meters_2 FOR VALUES IN (2);
ALTER TABLE meters REPLICA IDENTITY FULL;
ALTER TABLE meters_1 REPLICA IDENTITY FULL;
INSERT INTO meters SELECT g, 1 + g % 2, g * 100 FROM generate_series(1, 8) g;
-- @changes
UPDATE meters SET kwh = kwh + 1;
UPDATE meters SET zone = 3 - zone WHERE id IN (1, 2);
DELETE FROM meters WHERE id IN (3, 4);
