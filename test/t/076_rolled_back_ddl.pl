# Catalog rows of rolled-back DDL are pruned and their places reused within the same transaction.
use strict;
use warnings FATAL => 'all';

use Replicate::Schema;
use Replicate::Test;
use Test::More;

my ($pub, $sub) = database_pair(start_publisher(), start_subscriber(), 'reused');

# A page is pruned as it fills up, and only if it has a dead row that is older than the slot.
$pub->sql(
	q{SELECT format('CREATE SEQUENCE before_%s', g) FROM generate_series(1, 60) g \gexec
	CREATE TABLE near (id int PRIMARY KEY);
	SELECT format('DROP SEQUENCE before_%s', g) FROM generate_series(1, 60) g \gexec
	VACUUM pg_class;
	ALTER TABLE near ADD v int});
$pub->publish;
$pub->subscribe($sub);
$pub->sync;

$pub->sql(
	q{DO $$ BEGIN
	FOR i IN 1..15 LOOP
		BEGIN
			ALTER TABLE near ADD undone int;
			ALTER TABLE near ADD undone_too float8 DEFAULT random();
			RAISE no_data_found;
		EXCEPTION WHEN no_data_found THEN
		END;
		ALTER TABLE near ALTER v TYPE int USING random();
		INSERT INTO near VALUES (i);
	END LOOP; END $$});
mirrors($pub, $sub, 'decoding does not confuse them');

done_testing();
