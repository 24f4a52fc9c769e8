# Frames that are nonsense, but have good checksums or come from another node, crash nothing.
# REPLICATE_FUZZ multiplies the number of rounds.
use strict;
use warnings FATAL => 'all';

use lib 'test/fuzz';
use Frames;
use PostgreSQL::Test::Utils;
use Replicate::Distributor;
use Replicate::Test;
use Replicate::Writers;
use Test::More;

seed_random();
my $effort = $ENV{REPLICATE_FUZZ} // 1;
my $server = start_publisher('server', 'logical_decoding_work_mem = 64kB');
my $schema = q{
	CREATE TABLE item (id int PRIMARY KEY, note text, price numeric, facts jsonb, at timestamptz, tags text[]);
	CREATE TABLE pair (a smallint, b uuid, flag boolean, PRIMARY KEY (a, b));
};
my $uuid = 'a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11';

sub literal { my ($bytes) = @_; return q{'\x} . unpack('H*', $bytes) . q{'::bytea} }

# Runs each script, and rolls it back. Tests that some pass and some are found to be damaged.
sub survives
{
	my ($db, $test_name, @scripts) = @_;
	my %outcomes;

	$outcomes{$_}++
	  for split /\n/, $db->sql(
		q{CREATE FUNCTION pg_temp.try(script text) RETURNS text LANGUAGE plpgsql AS $$
		  BEGIN
			  EXECUTE script;
			  RAISE SQLSTATE 'FINE0';
		  EXCEPTION WHEN OTHERS THEN
			  RETURN SQLSTATE;
		  END $$;
		} . join '', map { "SELECT pg_temp.try(\$s\$$_\$s\$);\n" } @scripts);
	note join ', ', map { "$_: $outcomes{$_}" } sort keys %outcomes;
	return ok($outcomes{FINE0} && $outcomes{XX001}, $test_name);
}

# The main stream's row that has the most to offer, of those that a condition admits.
sub read_row
{
	my ($db, $condition) = @_;
	my %row;

	@row{qw(ordinal head totals payload)} = split /\|/, $db->sql(
		"SELECT ordinal, encode(int8send(stream) || int8send(ordinal) || pg_lsn_send(after_lsn)
		        || xid8send(last_xid) || timestamptz_send(last_commit) || int2send(format), 'hex'),
		        encode(totals, 'hex'), encode(payload, 'hex')
		   FROM replicate.queue_0 WHERE stream = 0 AND $condition ORDER BY raw_size DESC LIMIT 1");
	$_ = pack 'H*', $_ for @row{qw(head totals payload)};
	$row{tree} = parse_frame(unpack_block($row{payload}));
	return \%row;
}

# The statement that gives the row another frame, or else another payload for its own.
sub store
{
	my ($row, $frame, $payload) = @_;
	$payload //= pack_block($frame);
	my @columns = (length $frame, checksum($payload));

	return sprintf 'UPDATE replicate.queue_0 SET (raw_size, payload_checksum, checksum, payload)'
	  . ' = (%d, %d, %d, %s) WHERE (stream, ordinal) = (0, %s);',
	  @columns, checksum($row->{head} . pack('l>l>', @columns) . $row->{totals}), literal($payload),
	  $row->{ordinal};
}

sub spoil
{
	my ($tree) = @_;
	return rand() < 0.8 ? mutate($tree) : scramble(bytes_of($tree));
}

sub transactions_of { my ($row) = @_; return @{ $row->{tree} }[ 2 .. $#{ $row->{tree} } ] }

sub fuzz_listings
{
	my ($db, $row, $rounds, $test_name) = @_;
	my $frame = bytes_of($row->{tree});
	my @lsns = map { sprintf q{'%X/%X'}, unpack 'NN', $_->[1] } transactions_of($row);
	my $lsns = 'unnest(ARRAY[' . join(', ', @lsns) . ']::pg_lsn[]) l';
	my @queries = (
		(   "SELECT count(*) FROM $lsns, LATERAL (SELECT * FROM replicate.browse_commands(l) LIMIT 9) c"
		) x 3,
		"SELECT count(*) FROM replicate.pending_transactions('s')",
		"SELECT count(replicate.backlog_report(0, 1, l - 1)), count(replicate.queue_continues(l)) FROM $lsns",
		"SELECT count(*) FROM $lsns, replicate.read_ddl(1, l, 0)");

	return survives(
		$db,
		$test_name,
		map {
			(   $_ % 20
				? store($row, spoil($row->{tree}))
				: store($row, $frame, scramble($row->{payload})))
			  . $queries[ rand @queries ]
		} 1 .. $rounds);
}

my $pub = writable($server, 'source', $schema);
my $sub = Replicate::Database->create($server, 'target');
$pub->publish;
$pub->subscribe($sub);
$pub->sync;

sub halt_agent
{
	$pub->call('pause_subscription', 's');
	return $sub->wait_for(
		"SELECT count(*) = 0 FROM pg_stat_activity WHERE datname = 'target' AND application_name = 'replicate'"
	);
}

halt_agent();
my $start = $sub->sql('SELECT quote_literal(p) FROM replicate.subscriber_positions p');
$pub->backlog(
	qq{TRUNCATE pair;
	   INSERT INTO item VALUES (1, 'one', 1.5, '{"a": [1]}', '2020-01-01', '{x,y}'), (2, NULL, 2, '1', NULL, '{}');
	   BEGIN; INSERT INTO pair VALUES (1, '$uuid', true); UPDATE item SET id = 3 WHERE id = 2; COMMIT;
	   BEGIN; UPDATE pair SET flag = false; DELETE FROM item WHERE id = 1; COMMIT;
	   COMMENT ON TABLE pair IS 'two'});
$pub->wait_for("SELECT count(*) FROM replicate.pending_transactions('s')", 5);
my $small = read_row($pub, 'true');

$pub->sql(store($small, bytes_of($small->{tree})));
is($pub->sql("SELECT sum(commands) FROM replicate.pending_transactions('s')"),
	8, 'the format is as documented');
fuzz_listings($pub, $small, 300 * $effort, 'listings survive spoiled transactions');

# Each round delivers the same row again.
my $stops = 0;
for (1 .. 4 * $effort)
{
	$sub->sql(
		"UPDATE replicate.subscriber_positions SET (lsn, xid, committed_at) =
		     (SELECT lsn, xid, committed_at FROM (SELECT ($start\::replicate.subscriber_positions).*) p)"
	);
	$pub->sql(store($small, mutate($small->{tree}, qw(frame transaction)))
		  . "SELECT replicate.resume_subscription('s')");
	wait_until(
		sub { 'the agent; the status is ' . $pub->status('*') },
		sub {
			$pub->sql('SELECT count(last_error) FROM replicate.subscription_state')
			  ? ++$stops
			  : $sub->sql(
				"SELECT max(lsn) - '0/0' >= $small->{ordinal} FROM replicate.subscriber_positions")
			  eq 't';
		});
	halt_agent();
}
note "the agent has refused $stops frames";

$pub->sql(
	store($small, bytes_of($small->{tree})) . q{
	BEGIN;
	INSERT INTO item SELECT i, repeat('x', 1000) FROM generate_series(10, 5000) i;
	SAVEPOINT s; INSERT INTO item SELECT i, repeat('x', 1000) FROM generate_series(5001, 10000) i; ROLLBACK TO s;
	COMMIT});
my $is_later = "ordinal > $small->{ordinal} AND raw_size > 0";
$pub->wait_for("SELECT count(*) > 0 FROM replicate.queue_0 WHERE stream = 0 AND $is_later");
fuzz_listings($pub, read_row($pub, $is_later), 50 * $effort, 'listings survive spoiled manifests');

$pub->sql("SELECT replicate.reinitialize('s'), replicate.resume_subscription('s')");
$pub->sync;
is_deeply($sub->contents, $pub->contents, 'the agent survives spoiled frames, and can start over');
retire($pub);

# Writers send bare changes, and no DDL, which has the last shape and the last transaction.
my @shapes = @{ $small->{tree}[1] };
my @bodies = map { $_->[5] } transactions_of($small);
pop @$_ for \@shapes, \@bodies;
my $changes = [ 'frame', \@shapes, map { @$_[ 1 .. $#$_ ] } @bodies ];
my ($hub, $site) = hub_and_sites($server, 'hub', $schema, {}, [ $server, updates => 'queued' ]);
my ($peer) = mesh('peer', $schema, $server, $server);
for my $db ($hub, $site, $peer)
{
	my $node = $db->sql('SELECT min(node) FROM replicate.linked_nodes');

	survives(
		$db,
		"receive() on $db->{name} survives spoiled changes",
		map {
			"SET LOCAL session_replication_role = replica; SET LOCAL replicate.receiving_from = $node;"
			  . sprintf(
				"SELECT replicate.receive(%s, '%s'), replicate.finish_receiving(false)",
				literal(spoil($changes)),
				qw(y p x i) [ rand 4 ])
		} 1 .. 100 * $effort);
}

# The publisher answers each queue writer's first poll with a forgery. A stray byte at its end has
# all of it rolled back.
sub forge_reply
{
	my $kind = rand() < 0.7 ? 2 : int rand 9;
	my $messages = pack('CNCq>Q>N/a*', $kind, 0, 0, rand 3, 0, spoil($small->{tree})) . "\2";
	my $reply = pack('Q>q>NNN', 0, -1, 0, 0, length $messages) . pack_block($messages);

	return rand() < 0.8 ? $reply : substr $reply, 0, rand length $reply;
}

substr $_->[1], 0, 4, pack 'N', 1000 for transactions_of($small);
my $forgeries = 4 * $effort;
my $liar = writable($server, 'liar', $schema);
$liar->publish;
$liar->sql(
	q{CREATE SCHEMA forgery;
	  CREATE UNLOGGED TABLE forgery.replies (id serial, reply bytea);
	  CREATE SEQUENCE forgery.served;
	  ALTER FUNCTION replicate.serve RENAME TO serve_honestly;
	  CREATE FUNCTION replicate.serve(bytea, text, text, text, text) RETURNS bytea LANGUAGE plpgsql AS $$
	  DECLARE
		  forged bytea;
	  BEGIN
		  IF $2 = 'outlet_serve_poll' AND current_setting('forgery.is_done', true) IS NULL THEN
			  SET forgery.is_done = on;
			  SELECT reply INTO forged FROM forgery.replies WHERE id = (SELECT nextval('forgery.served'));
		  END IF;
		  RETURN coalesce(forged, replicate.serve_honestly($1, $2, $3, $4, $5));
	  END $$;
	  INSERT INTO forgery.replies (reply) VALUES }
	  . join ', ', map { '(' . literal(forge_reply()) . ')' } 1 .. $forgeries);

my $distributor = start_distributor();
my $dist = distribute($distributor, $liar);
for my $round (1 .. $forgeries)
{
	wait_until(
		"forgery $round to fail",
		sub {
			# This spares the pause between attempts.
			$dist->sql(
				"SELECT replicate.restart_capture(publisher) FROM replicate.capture_health
				  WHERE publisher <> 0 AND (replicate.worker_report(0, publisher)).trouble = 'failing'");
			$liar->sql("SELECT last_value > $round FROM forgery.served") eq 't';
		});
}
my $final = Replicate::Database->create($server, 'final');
$liar->sql('INSERT INTO item VALUES (1)');
$dist->subscribe($final);
converges($dist, $final, 'a distributor survives spoiled replies, and goes on');

unlike(
	slurp_file($_->logfile),
	qr/terminated by signal|terminating any other/,
	$_->name . ' has not crashed') for $server, $distributor;

done_testing();
