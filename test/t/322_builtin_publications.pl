# Built-in subscriptions to publications FOR ALL TABLES run beside ours, on either side.
use strict;
use warnings FATAL => 'all';

use Replicate::Test;
use Test::More;

my $publisher = start_publisher('publisher', 'replicate.queue_history_size = 0');
my $subscriber = start_subscriber(
	'subscriber',
	'wal_level = logical',
	'max_logical_replication_workers = 6',
	'max_worker_processes = 12',
	'wal_retrieve_retry_interval = 100ms');
my $schema = q{
	CREATE TABLE item (id int PRIMARY KEY, note text);
	ALTER TABLE item ALTER note SET STORAGE EXTERNAL;
	CREATE TABLE keyless (n int);
	ALTER TABLE keyless REPLICA IDENTITY FULL;
};

# Returns a new database with a built-in subscription to the source. Errors would disable it.
sub follow
{
	my ($source, $name, $tables) = @_;
	my $db = Replicate::Database->create($subscriber, $name);
	my $dsn = $source->dsn;

	$source->sql("SELECT pg_create_logical_replication_slot('$name', 'pgoutput')");
	$db->sql(
		"$tables; CREATE SUBSCRIPTION $name CONNECTION '$dsn' PUBLICATION everything
		 WITH (create_slot = false, disable_on_error)");
	$db->wait_for("SELECT bool_and(srsubstate = 'r') FROM pg_subscription_rel");
	return $db;
}

sub keeps_up
{
	my ($source, $db, $test_name) = @_;
	my $id = $source->sql("INSERT INTO item SELECT max(id) + 1, 'last' FROM item RETURNING id");
	local $Test::Builder::Level = $Test::Builder::Level + 1;

	$db->wait_for(
		"SELECT EXISTS (SELECT FROM item WHERE id = $id) OR NOT subenabled
		   FROM pg_subscription WHERE subname = current_database()");
	return is_deeply($db->contents, $source->contents, $test_name);
}

my ($pub, $sub) = map { Replicate::Database->create($_, 'shop') } $publisher, $subscriber;
$_->sql("$schema CREATE PUBLICATION everything FOR ALL TABLES") for $pub, $sub;
my $early = follow($pub, 'early', $schema);
my $downstream = follow($sub, 'downstream', $schema);

$pub->sql(
	"INSERT INTO item VALUES (1, 'one'); INSERT INTO keyless VALUES (1), (2); CREATE EXTENSION replicate"
);
$pub->publish;
$pub->subscribe($sub);
converges($pub, $sub, 'the first copy is made');

$pub->sql(
	q{INSERT INTO item SELECT i, string_agg(md5(i || ' ' || j), '')
	    FROM generate_series(2, 300) i, generate_series(1, 200) j GROUP BY i;
	  UPDATE keyless SET n = 3 WHERE n = 1;
	  CREATE INDEX ON keyless (n);
	  ALTER TABLE keyless ALTER n TYPE bigint});
converges($pub, $sub, 'rows and DDL are delivered');
$pub->wait_for('SELECT trimmed_until IS NOT NULL FROM replicate.capture_state');
$pub->sql("SELECT FROM replicate.resync('s'); SELECT FROM replicate.trace('p', '1 h')");
keeps_up($pub, $early, 'a built-in subscription from before the extension outlives a trim');

$early->sql('ALTER SUBSCRIPTION early REFRESH PUBLICATION');
my $late = follow($pub, 'late', $schema);
is($_->sql('SELECT count(*) FROM pg_subscription_rel'), 2, "$_->{name} has only the users' tables")
  for $early, $late;
keeps_up($pub, $late, 'a new built-in subscription works');

is( $pub->sql(
		q{SELECT string_agg(relname, ' ') FROM pg_class
		   WHERE relnamespace = 'replicate'::regnamespace AND relkind = 'r' AND relrewrite = 0}),
	'',
	'no table of the extension is decoded');
is( $pub->error(
		q{SELECT format('DELETE FROM %s WHERE false', oid::regclass) FROM pg_class
		   WHERE relnamespace = 'replicate'::regnamespace AND relkind = 'r' \gexec}),
	'',
	'each has a replica identity');

$pub->sync;
$downstream->wait_for('SELECT count(*) FROM item', $sub->sql('SELECT count(*) FROM item'));
is_deeply($downstream->contents, $pub->contents,
	'a built-in subscriber of our subscriber keeps up');

# Without the library there, a new subscription asks for our tables, as the manual says.
PostgreSQL::Test::Utils::run_log([ qw(pg_dump --schema-only -n replicate), $sub->dsn ],
	'>', \my $ours)
  or die 'pg_dump failed';
my $further = follow($sub, 'further', "$schema\n$ours\n");
$pub->sql('DELETE FROM item WHERE id > 10');
$pub->sync;
$further->wait_for('SELECT count(*) FROM item', 10);
is_deeply($further->contents, $pub->contents, 'so does a new one that has been given our tables');

$pub->sql('DROP EXTENSION replicate');
keeps_up($pub, $early, 'dropping the extension disturbs nothing');

done_testing();
