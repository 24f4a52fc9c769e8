-- The step from the made-up version to the library's own.
DROP TABLE replicate.novelties;
ALTER VIEW replicate.renamed_workers RENAME TO wanted_workers;
ALTER TABLE replicate.subscription_state DROP COLUMN novelty;
