# The main job from end to end, on a schema like an application's, with pg_dump as the oracle.
use strict;
use warnings FATAL => 'all';

use PostgreSQL::Test::Utils;
use Replicate::Test;
use Test::More;

my ($pub, $sub) =
  database_pair(start_publisher(), start_subscriber(), 'shop', slurp_file('test/schemas/shop.sql'));

$pub->sql("SELECT replicate.create_publication('p', schemas => '{public}')");
$pub->subscribe($sub);
converges($pub, $sub, 'the first copy has the rows');

sub schema
{
	my ($db) = @_;
	my ($dump, $errors) = run_command([ qw(pg_dump --schema-only --schema=public), $db->dsn ]);

	die $errors if $errors;
	return [ grep { !/^\\(un)?restrict / } split /\n/, $dump ];
}

is_deeply(schema($sub), schema($pub), 'and the schema');

my $sequences = "SELECT sequencename, last_value FROM pg_sequences WHERE schemaname = 'public'";
for my $query ($sequences, 'SELECT * FROM sales_by_grade', 'SELECT * FROM customer_tools')
{
	is($sub->sql("$query ORDER BY 1"), $pub->sql("$query ORDER BY 1"), "and the result of $query");
}

# The triggers stamp the time, so one that fired again would show.
my $changes = q{
	UPDATE tool SET description = concat(description, ' quietly');
	UPDATE customer SET customer_id = customer_id + 100 WHERE customer_id % 3 = 0;
	UPDATE payment SET payment_date = payment_date + 20 WHERE payment_date < '2024-03-01';
	DELETE FROM payment WHERE payment_id % 7 = 0;
	BEGIN;
	INSERT INTO store (town, manager_id) VALUES ('Cork', (SELECT max(staff_id) + 1 FROM staff));
	INSERT INTO staff (store_id, name) VALUES (currval('store_store_id_seq'), 'Niamh');
	COMMIT;
};

$pub->sql($changes);
converges($pub, $sub, 'changes that fire triggers, cascade and move rows between partitions');
$pub->backlog($changes . 'TRUNCATE rental CASCADE');
converges($pub, $sub, 'the same as a backlog, then a cascading TRUNCATE');

done_testing();
