# A subscriber that already has the data, and reinitializing by difference.
use strict;
use warnings FATAL => 'all';

use Replicate::Drift;
use Replicate::Test;
use Test::More;

my $publisher = start_publisher();
my $subscriber = start_subscriber();

# A dump of a live publisher, which is stale by the time it is restored.
my ($pub, $sub) = database_pair(
	$publisher, $subscriber, 'dumped', q{
	CREATE TABLE customer (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, name text);
	INSERT INTO customer (name) SELECT 'name' FROM generate_series(1, 100);
});
$pub->init_pgbench;
my $load = $pub->start_pgbench('--rate=500');
$pub->wait_for_history(50);

my $dump = $publisher->basedir . '/dump.sql';
$pub->start(qw(pg_dump -t pgbench_* -t customer -f), $dump)->finish or die 'pg_dump failed';
$sub->start(qw(psql -Xq -v ON_ERROR_STOP=1 -f), $dump)->finish or die 'psql failed';
$pub->sql(
	"DELETE FROM customer WHERE id <= 10;
	 UPDATE customer SET name = 'renamed' WHERE id = 11;
	 INSERT INTO customer (name) VALUES ('newer than the dump')");
$pub->wait_for_history(100);

my @sound = ($sub, 'customer WHERE id BETWEEN 20 AND 100');
my $versions = row_versions(@sound);
$pub->publish;
$pub->subscribe($sub, init => 'nosync');
$pub->sync;
is(drift($pub), '', 'once it is initialized, nothing differs');
$pub->sql("INSERT INTO customer (name) VALUES ('streamed')");
$sub->wait_for_history(100);
$pub->stop_pgbench($load);
is_mended($pub, $sub, 'a stale dump is mended with the publisher live');
is(row_versions(@sound), $versions, 'sound rows are not written');
is($pub->sql("SELECT count(*) FROM replicate.conflicts WHERE table_name = 'public.customer'"),
	11, 'replaced and removed rows are kept');

$sub->sql("DELETE FROM customer WHERE id = 12; UPDATE customer SET name = 'local' WHERE id = 13");
$pub->call('reinitialize', 's');
is_mended($pub, $sub, 'reinitialize mends');
is(row_versions(@sound), $versions, 'by difference');

# The schema is checked in the call.
($pub, $sub) = database_pair($publisher, $subscriber, 'checked');
$pub->publish;
for my $verify (qw(true false))
{
	my $call = $pub->subscribe_call($sub, init => 'nosync', verify => $verify);

	fails_with($pub, $call, qr/item/, qr/\S/, "verify => $verify: a missing table is named");
	$sub->sql('CREATE TABLE item (id int PRIMARY KEY)');
	fails_with($pub, $call, qr/note/, qr/\S/, "verify => $verify: a missing column is named");
	$sub->sql('DROP TABLE item');
}
is($pub->sql('SELECT count(*) FROM replicate.status'), 0, 'no subscription is made');
is($sub->sql("SELECT count(*) FROM pg_namespace WHERE nspname ~ 'replicate'"),
	0, 'and nothing on the subscriber');

$sub->sql(
	"CREATE TABLE item (id int PRIMARY KEY, note text); INSERT INTO item VALUES (1, 'local')");
$pub->subscribe($sub, init => 'nosync', verify => 'false');
$pub->sql("INSERT INTO item VALUES (4, 'four')");
$pub->sync;
is($sub->sql('SELECT * FROM item ORDER BY id'),
	"1|local\n4|four", 'verify => false trusts the rows, and delivers all that follows the call');

# An initialization that a crash interrupts.
$pub->call('drop_subscription', 's');
my $lock = $sub->session('BEGIN; SELECT FROM item WHERE id = 1 FOR UPDATE');
$pub->subscribe($sub, init => 'nosync');
$sub->blocked_pid;
like($pub->status('state'), qr/^(initializing|resyncing)$/, 'it is not replicating until mended');
crash($publisher);
$lock->quit;
is_mended($pub, $sub, 'and is taken up again after a crash');

# A writer at the time of the call shows that the two sides cannot be trusted to be equal.
$pub->call('drop_subscription', 's');
my $writer = $pub->session("BEGIN; INSERT INTO item VALUES (5, 'five')");
$pub->sql("INSERT INTO item VALUES (6, 'six')");
$publisher->psql(
	'checked', $pub->subscribe_call($sub, init => 'nosync', verify => 'false'),
	stderr => \my $messages,
	timeout => $PostgreSQL::Test::Utils::timeout_default,
	on_error_die => 1);
like($messages, qr/NOTICE: .*verified after all/, 'verify => false beside a writer gives notice');
$writer->query_safe('COMMIT');
$writer->quit;
is_mended($pub, $sub, 'and loses no row');

done_testing();
