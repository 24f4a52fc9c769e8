# What works with the queue on the publisher works the same on a remote distributor.

use strict;
use warnings FATAL => 'all';

use PostgreSQL::Test::Utils;
use Replicate::Disaster;
use Replicate::Distributor;
use Replicate::Drift;
use Replicate::Test;
use Test::More;

my @nodes = (start_publisher(), start_distributor(), start_subscriber());
my ($publisher, $distributor, $subscriber) = @nodes;

sub checking_and_mending
{
	my ($pub, $dist, $sub) = distributed_trio(\@nodes, 'bank', $BANK);
	my $load = start_load($pub);
	is(drift($dist), '', 'lag does not look like drift');

	$sub->sql(
		"DELETE FROM branch WHERE id = 1; UPDATE branch SET name = 'x'; INSERT INTO branch VALUES (3, 'y');
	           DELETE FROM journal WHERE ctid = (SELECT min(ctid) FROM journal)");
	is(drift($dist), 'branch 1 1 1, journal 1 0 0', 'validation finds the differences');
	is(drift($dist, "tables => '{branch}', condition => 'id < 2 AND now() IS NOT NULL'"),
		'branch 1 0 0', 'also under a condition');
	is( $dist->sql(
			"SELECT publisher_row ->> 'name' FROM replicate.diff('s', 'branch') WHERE kind = 'different'"
		),
		'Lewes',
		'diff lists them');
	like($dist->status('hint'), qr/resync.*public\.branch/, 'the status names the tables');
	fails_with(
		$dist,
		"SELECT replicate.validate('s', '{nothing}')",
		'does not exist',
		'spelling', 'errors of the publisher come through');

	is(resync($dist, "tables => '{branch}', direction => 'to_publisher'"),
		'branch 1 0 0', 'a row is brought back');
	is($pub->sql('SELECT name FROM branch WHERE id = 3'), 'y', 'to the publisher');
	$sub->sql("INSERT INTO branch VALUES (4, 'z')");
	$dist->sql(
		"BEGIN; SELECT replicate.resync('s', '{branch}', direction => 'to_publisher'); ROLLBACK");
	is($pub->sql('SELECT count(*) FROM branch'), '3', 'but not by a call that is rolled back');
	is(resync($dist), 'branch 1 1 1, journal 1 0 0', 'resync mends the rest under load');
	$pub->stop_pgbench($load);
	is_mended($dist, $sub, 'the sides are equal');

	$dist->pause_subscription;
	$pub->sql(
		"BEGIN; UPDATE branch SET name = 'skipped'; DELETE FROM journal; COMMIT; UPDATE account SET balance = 0"
	);
	$dist->wait_for('SELECT pending_transactions = 2 AND lag > 0 FROM replicate.status');
	my $lsn = $dist->sql("SELECT min(lsn) FROM replicate.pending_transactions('s')");
	is( $dist->sql(
			"SELECT DISTINCT new_row ->> 'name' FROM replicate.browse_commands('$lsn', '{branch}')"
		),
		'skipped',
		'the queue can be browsed');
	$dist->sql(
		"SELECT replicate.skip_transaction('s', '$lsn', '{branch}'), replicate.resume_subscription('s')"
	);
	is(drift($dist), 'branch 0 0 3', 'the part of a table is skipped');
	is(make_good($dist), 'branch 0 0 3', 'and made good');
	ok( $dist->wait_for(
			'SELECT state, lag, drift, skipped FROM replicate.status',
			'replicating|0|0|0'),
		'the status is clean');
	is( $dist->sql(
			"SELECT capture_latency > '0' AND delivery_latency >= '0' FROM replicate.trace('p')"),
		't',
		'a token is traced');

	$sub->sql('DELETE FROM branch');
	$dist->sql(
		"SELECT replicate.alter_subscription('s', validate_every => '1 s', auto_resync => true)");
	ok($sub->wait_for('SELECT count(*) = 3 FROM branch'), 'a scheduled validation mends');
	return disband($pub, $dist);
}

sub every_init
{
	my ($pub, $dist, $sub) = distributed_trio(\@nodes, 'seeds', $BANK);
	my $load = start_load($pub);
	$subscriber->backup('subscriber');
	$publisher->backup('publisher');
	more_rows($sub);

	my %copies = (
		of_subscriber => start_copy($subscriber, 'subscriber', 'of_subscriber'),
		of_publisher => start_copy($publisher, 'publisher', 'of_publisher'));
	my %subscribers = map { $_ => Replicate::Database->new($copies{$_}, 'seeds') } keys %copies;
	$dist->subscribe($subscribers{$_}, name => $_, init => 'backup') for sort keys %copies;
	$subscribers{loaded} = Replicate::Database->create($subscriber, 'loaded');
	$dist->subscribe($subscribers{loaded}, name => 'loaded');
	$dist->sync('loaded');
	$pub->stop_pgbench($load);
	catches_up($dist, $subscribers{$_}, "$_, under load", $_) for sort keys %subscribers;
	is($dist->sql('SELECT count(*) FROM replicate.conflicts'), '0', 'with no row mended');
	ok($subscribers{of_publisher}->wait_for_no_trace, 'the copy of the publisher keeps no WAL');

	$dist->call('drop_subscription', $_) for keys %subscribers;
	$subscribers{loaded}->sql('DELETE FROM branch WHERE id = 1');
	$dist->subscribe($subscribers{loaded}, name => 'trusted', init => 'nosync', verify => 'false');
	$pub->sql("UPDATE branch SET name = 'new' WHERE id = 2");
	$dist->sync('trusted');
	is($subscribers{loaded}->sql('TABLE branch'),
		'2|new', 'nosync without verify takes the rows as they are');
	$dist->call('reinitialize', 'trusted');
	$dist->sync('trusted');
	is_deeply($subscribers{loaded}->contents, $pub->contents, 'reinitialize mends them');
	$_->stop('immediate') for values %copies;
	return disband($pub, $dist);
}

sub articles
{
	my ($pub, $sub) = database_pair(
		$publisher, $subscriber, 'articles', q{
		CREATE TYPE mood AS ENUM ('calm', 'wild');
		CREATE FUNCTION is_odd(n int) RETURNS boolean IMMUTABLE LANGUAGE plpgsql
			AS 'BEGIN RETURN 100 / n * 0 + n % 2 = 1; END';
		CREATE TABLE plain (id serial PRIMARY KEY, region text, secret text);
		CREATE TABLE coded (unread int DEFAULT 7, id int PRIMARY KEY, mood mood);
		CREATE TABLE child (id int PRIMARY KEY, parent int REFERENCES plain);
		CREATE TABLE wide (id serial PRIMARY KEY, n int, body text);
		ALTER TABLE wide ALTER body SET STORAGE EXTERNAL;
		INSERT INTO plain (region) VALUES ('north'), ('south');
		INSERT INTO wide VALUES (1, 0, repeat('x', 10000));
	});
	$pub->sql(
		q{
		SELECT replicate.create_publication('p', '{wide}');
		SELECT replicate.add_article('p', 'plain', '{id, region}', 'region = replicate.parameter(''region'')');
	});
	my $dist = distribute($distributor, $pub);
	fails_with(
		$dist,
		$dist->subscribe_call($sub),
		'needs parameter',
		'parameters', 'parameters are checked');
	$dist->subscribe($sub, parameters => '{"region": "north"}');
	$dist->sync;

	$sub->sql('DELETE FROM wide');
	$pub->sql('UPDATE wide SET n = 1');
	$dist->sync;
	is($sub->sql('SELECT n, length(body) FROM wide'),
		'1|10000', 'a repair borrows from the publisher');

	$dist->pause_subscription;
	$pub->sql(
		"SELECT setval('wide_id_seq', 40); INSERT INTO plain (region, secret) VALUES ('south', 'x'), ('north', 'x');
	           ALTER TABLE wide ADD note text");
	$dist->wait_for('SELECT pending_transactions = 2 FROM replicate.status');
	$publisher->stop;
	$dist->call('resume_subscription', 's');
	ok( $sub->wait_for(
			"SELECT EXISTS (SELECT FROM pg_attribute WHERE attrelid = 'wide'::regclass AND attname = 'note')"
		),
		'the queue is delivered while the publisher is down');
	is($sub->sql("TABLE plain; SELECT last_value FROM wide_id_seq"),
		"1|north\n4|north\n40", 'filtered, and with its sequences');
	ok( $dist->wait_for(
			"SELECT state || last_error ~ '^retrying.*publisher' AND lag IS NULL FROM replicate.status"
		),
		'the status does not look healthy');
	fails_with(
		$dist,
		"SELECT replicate.wait_for_sync('s', '0.2 s')",
		'timed out.*publisher',
		'', 'nor does wait_for_sync');
	$publisher->start;

	$pub->sql(
		q{SELECT replicate.add_article('p', 'coded', row_filter => 'is_odd(id) AND mood = ''wild''')}
	);
	$dist->sync;
	$pub->sql(
		"INSERT INTO coded (id, mood) SELECT g, CASE WHEN g <= 1000 THEN 'wild' ELSE 'calm' END::mood
	             FROM generate_series(1, 50000) g;
	           UPDATE coded SET mood = 'wild' WHERE id > 49990; UPDATE coded SET mood = 'calm' WHERE id < 10"
	);
	$dist->sync;
	is($sub->sql('SELECT count(*), min(id), max(id) FROM coded'),
		'500|11|49999', 'the publisher evaluates a filter that needs its code');
	$pub->sql("INSERT INTO coded (id, mood) VALUES (-1, 'wild'), (0, 'wild')");
	stops_with($dist, qr/fails for row \{"id": ?0\}.*division by zero/,
		'a filter that fails there');
	$pub->sql(q{SELECT replicate.alter_article('p', 'coded', row_filter => 'id BETWEEN 0 AND 2')});
	$dist->call('resume_subscription', 's');

	$pub->sql(
		q{SELECT replicate.add_article('p', 'child', join_filter => 'plain'); INSERT INTO child VALUES (1, 1), (2, 2)}
	);
	$dist->sync;
	$pub->sql(
		"UPDATE plain SET region = CASE region WHEN 'north' THEN 'south' ELSE 'north' END;
	           INSERT INTO child VALUES (3, 3), (4, 4)");
	$dist->sync;
	is( $sub->sql(
			'SELECT array_agg(id ORDER BY id) FROM coded; SELECT array_agg(id ORDER BY id) FROM child'
		),
		"{0,1,2}\n{2,3}",
		'a filter is changed, and children follow their parents');
	is(drift($dist), '', 'validation agrees');

	my $report = Replicate::Database->create($subscriber, 'report');
	$pub->sql("SELECT replicate.create_publication('nightly', '{plain}', kind => 'snapshot')");
	$dist->subscribe($report, name => 'nightly', publication => 'nightly');
	$dist->sync('nightly');
	$pub->sql('ALTER TABLE plain ADD size int; INSERT INTO plain (size) VALUES (7)');
	$dist->call('synchronize', 'nightly');
	my $summary =
	  "SELECT max(id), max(size), count(*), pg_sequence_last_value(pg_get_serial_sequence('plain', 'id')) FROM plain";
	is($report->sql($summary), $pub->sql($summary), 'a snapshot publication is refreshed');

	$dist->sql(
		"SELECT replicate.alter_publication('p', replicate_ddl => false, max_retention => '5 days')"
	);
	is($pub->sql("SELECT max_retention FROM replicate.publications WHERE publication = 'p'"),
		'5 days', 'options can be set from the distributor');
	$pub->sql('ALTER TABLE wide ALTER n TYPE int USING n + 1');
	ok($dist->wait_for("SELECT drift = 1 FROM replicate.status WHERE subscription = 's'"),
		'a rewrite that is not replicated is noticed');
	return disband($pub, $dist);
}

checking_and_mending();
every_init();
articles();

done_testing();
