# Shortcuts for speed must be taken where they help, and give the same rows.

use strict;
use warnings FATAL => 'all';

use Replicate::Drift;
use Replicate::Test;
use Test::More;

my @parallel = (
	'min_parallel_table_scan_size = 0',
	'parallel_setup_cost = 0',
	'parallel_tuple_cost = 0',
	'log_min_messages = debug1');
my $publisher = start_publisher('publisher', @parallel);
my $subscriber = start_subscriber('subscriber', @parallel, 'wal_level = logical');

my ($pub, $sub) = replicated_pair(
	$publisher, $subscriber, 'hall', q{
	CREATE TABLE guest (id int PRIMARY KEY, seat int UNIQUE, story text);
	ALTER TABLE guest ALTER story SET STORAGE EXTERNAL;
	INSERT INTO guest SELECT n, n, repeat('x', CASE WHEN n % 50 = 0 THEN 9000 ELSE 9 END)
	  FROM generate_series(1, 4000) n});

sub swap_seats
{
	my ($first, $last) = @_;

	$pub->backlog(
		qq{DO \$\$ DECLARE taken int; given int; BEGIN FOR i IN $first..$last LOOP
		       SELECT seat INTO given FROM guest WHERE id = 2 * i;
		       SELECT seat INTO taken FROM guest WHERE id = 2 * i - 1;
		       UPDATE guest SET seat = NULL WHERE id = 2 * i;
		       UPDATE guest SET seat = given WHERE id = 2 * i - 1;
		       UPDATE guest SET seat = taken WHERE id = 2 * i;
		       COMMIT;
		   END LOOP; END \$\$});
	return $pub->sync;
}

swap_seats(1, 24);
is(drift($pub), '', 'unique values that change hands');
cmp_ok($sub->sql('SELECT count(DISTINCT xmin::text) FROM guest WHERE id <= 48'),
	'<', 8, 'take few transactions');
swap_seats(20, 120);
is(drift($pub), '', 'also among large values that stay as they are');
$pub->sql("UPDATE guest SET story = repeat('y', 3000) WHERE id BETWEEN 300 AND 500 AND id % 4 = 0");
swap_seats(151, 250);
cmp_ok($sub->sql('SELECT count(DISTINCT xmin::text) FROM guest WHERE id BETWEEN 301 AND 500'),
	'<', 20, 'and between rows with and without those');

is($pub->sql('SELECT count(*) FROM replicate.conflicts'), 0, 'with no conflict');

# The subscriber counts a deleted row only where an update has been replaced.
sub replaces_rows
{
	my ($work) = @_;
	my $query = "SELECT n_tup_del FROM pg_stat_user_tables WHERE relname = 'guest'";
	my $agent = "FROM pg_stat_activity WHERE application_name ~ '^replicate' AND datname = 'hall'";
	my $count = sub {
		my $pids = $sub->sql("SELECT array_agg(pid) $agent");

		$sub->sql("SELECT pg_terminate_backend(pid, 60000) FROM unnest('$pids'::int[]) pid")
		  if $pids;
		return $sub->sql($query);
	};
	my $before = $count->();

	$work->();
	return $count->() > $before;
}

ok(replaces_rows(sub { swap_seats(1, 24) }), 'the rows are replaced');
for my $case (
	[ 'ALTER TABLE guest ADD own int', 'ALTER TABLE guest DROP own' ],
	[ 'CREATE TABLE tip (guest int REFERENCES guest)', 'DROP TABLE tip' ])
{
	$sub->sql($case->[0]);
	ok(!replaces_rows(sub { swap_seats(1, 24) }), "but not after $case->[0]");
	cmp_ok($sub->sql('SELECT count(DISTINCT xmin::text) FROM guest WHERE id <= 48'),
		'<', 8, 'where they go in order, and still in few transactions');
	$sub->sql($case->[1]);
}

swap_seats(1, 24);
$sub->sql("SELECT pg_create_logical_replication_slot('further', 'test_decoding')");
$pub->sql("UPDATE guest SET story = 'later' WHERE id IN (101, 102)");
swap_seats(1, 24);
$sub->sql('CHECKPOINT');
is( $sub->sql(
		"SELECT string_agg(DISTINCT split_part(data, ': ', 2), ' ')
		   FROM pg_logical_slot_get_changes('further', NULL, NULL) WHERE data ~ '^table public.guest'"),
	'UPDATE',
	'whoever decodes the subscriber sees updates');

$pub->sql(
	'CREATE TABLE coat (id int PRIMARY KEY, n int); INSERT INTO coat SELECT generate_series(1, 900), 0'
);
$pub->sync;
$sub->sql(
	'DELETE FROM coat WHERE id % 100 = 0; INSERT INTO coat SELECT generate_series(1000, 1200, 100), -1'
);
$pub->backlog(
	q{DO $$ BEGIN FOR i IN 1..300 LOOP
	      UPDATE coat SET n = n + 1 WHERE id = i; UPDATE coat SET n = n + 1 WHERE id = i;
	      DELETE FROM coat WHERE id = 300 + i; INSERT INTO coat VALUES (300 + i, 1);
	      INSERT INTO coat VALUES (900 + i, 1); DELETE FROM coat WHERE id = 900 + i AND i > 250;
	      DELETE FROM coat WHERE id = 600 + i;
	      COMMIT;
	  END LOOP; END $$});
converges(
	$pub, $sub, 'a backlog with many conflicts, each recorded once',
	conflicts => join ' ',
	('update_missing delete_missing insert_exists delete_missing') x 3);
is( $pub->sql(
		"SELECT count(DISTINCT lsn), string_agg(local_row ->> 'n', ' ') FROM replicate.conflicts"),
	'3|-1 -1 -1',
	'with its transaction and the row that it replaced');
cmp_ok($sub->sql('SELECT count(DISTINCT xmin::text) FROM coat'), '<', 4, 'is not taken apart');

# The second batch is looked over before it is tried, and the third has no conflict.
$sub->sql('DELETE FROM coat WHERE id IN (10, 20)');
my @offsets;
for my $first (1, 11, 21)
{
	push @offsets, -s $subscriber->logfile;
	$sub->sql("INSERT INTO coat VALUES (-$first, -1)") if $first < 21;
	$pub->sql("BEGIN; UPDATE coat SET n = 7 WHERE id BETWEEN $first AND $first + 9;
	           INSERT INTO coat VALUES (-$first, 0); COMMIT");
	$pub->sync;
}
is(drift($pub), '', 'conflicts in one batch after another');
unlike(PostgreSQL::Test::Utils::slurp_file($subscriber->logfile, $offsets[1]),
	qr/duplicate key/, 'cost no failed attempt');

$sub->sql('UPDATE guest SET story = NULL WHERE id = 3999');
my %offsets = map { $_->name => -s $_->logfile } $publisher, $subscriber;
is(drift($pub), 'guest 0 0 1', 'validation finds a difference');
like(
	PostgreSQL::Test::Utils::slurp_file($_->logfile, $offsets{ $_->name }),
	qr/starting background worker process "parallel worker/,
	'with parallel workers on the ' . $_->name) for $publisher, $subscriber;

done_testing();
