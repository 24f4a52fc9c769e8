# What validate and diff report, for which tables and rows, and when they refuse.
use strict;
use warnings FATAL => 'all';

use Replicate::Drift;
use Replicate::Test;
use Test::More;

my $publisher = start_publisher();
my $subscriber = start_subscriber();

my ($pub, $sub) = replicated_pair(
	$publisher, $subscriber, 'counted', q{
	CREATE TABLE item (id int PRIMARY KEY, note text, at timestamptz);
	INSERT INTO item SELECT g, 'note', '2020-01-01 00:00Z'::timestamptz + g * interval '1 day'
	  FROM generate_series(1, 100) g;
	CREATE TABLE keyless (n int);
	INSERT INTO keyless VALUES (1), (1), (1), (2), (NULL);
	CREATE TABLE part (id int PRIMARY KEY) PARTITION BY RANGE (id);
	CREATE TABLE part_high PARTITION OF part FOR VALUES FROM (10) TO (20);
	CREATE TABLE part_low PARTITION OF part FOR VALUES FROM (0) TO (10);
	INSERT INTO part VALUES (1), (11);
});

sub validation
{
	my ($arguments) = @_;
	return $pub->sql("SELECT * FROM replicate.validate('s', $arguments) ORDER BY table_name");
}

is( validation("exclude => '{keyless}'"),
	"public.item|100|100|0|0|0\npublic.part_high|1|1|0|0|0\npublic.part_low|1|1|0|0|0",
	'equal tables are listed with their sizes');

$sub->sql(
	"DELETE FROM item WHERE id IN (1, 2, 50);
	 INSERT INTO item VALUES (0, 'extra', '2020-01-01 00:00Z'), (200, 'extra', NULL);
	 UPDATE item SET note = NULL WHERE id = 3;
	 DELETE FROM keyless WHERE ctid = (SELECT min(ctid) FROM keyless WHERE n = 1);
	 INSERT INTO keyless VALUES (2), (NULL);
	 DELETE FROM part_low");
my $damaged = $sub->contents;
my $all = 'item 3 2 1, keyless 1 2 0, part_low 1 0 0';

is(drift($pub), $all, 'missing, extra and different rows are counted, and so are duplicates');
is(validation("'{item}', method => 'count'"), 'public.item|100|99|||', 'by count only');
is(drift($pub, "tables => '{keyless}'"), 'keyless 1 2 0', 'chosen tables');
is(drift($pub, "tables => '{part}'"), 'part_low 1 0 0', 'a parent stands for its partitions');
is(drift($pub, "exclude => '{item, part}'"), 'keyless 1 2 0', 'all but some');

my $january = q{$$at >= '2020-01-01 00:00Z' AND at < '2020-02-01 00:00Z'$$};
is(validation("'{item}', condition => $january"), 'public.item|30|29|2|1|1', 'a date range');
is( $pub->sql(
		"SELECT subscription, table_name, method, condition = $january, publisher_rows,
		        subscriber_rows, missing, extra, different
		   FROM replicate.validations ORDER BY at DESC LIMIT 1"),
	's|public.item|checksum|t|30|29|2|1|1',
	'the result is kept');
is(validation("'{item}', condition => $january, method => 'count'"),
	'public.item|30|29|||', 'a count within a range');

my $rows = "SELECT key, kind, publisher_row->'note', subscriber_row->'note' FROM replicate.diff";
is( $pub->sql("$rows('s', 'item', $january) ORDER BY key"),
	join("\n",
		'{"id": 0}|extra||"extra"',
		'{"id": 1}|missing|"note"|',
		'{"id": 2}|missing|"note"|',
		'{"id": 3}|different|"note"|null'),
	'diff lists the rows');
is( $pub->sql(
		"SELECT kind, coalesce(publisher_row, subscriber_row) FROM replicate.diff('s', 'keyless')
		  ORDER BY 1, 2"),
	qq{extra|{"n": null}\nextra|{"n": 2}\nmissing|{"n": 1}},
	'also those of a keyless table');
is_deeply($sub->contents, $damaged, 'none of this changes the subscriber');

# Conditions.
my @item = ("tables => '{item}'");
for my $side ([ publisher => 'note IS NOT NULL' ], [ subscriber => 'note IS NULL' ])
{
	is(drift($pub, @item, "condition => 'id = 3 AND $side->[1]'"),
		'item 0 0 1', "a row that matches only on the $side->[0] is different");
}

# In the caller's session this is 2020-01-02 00:00Z, the time of row 1.
is( $pub->sql(
		"SET DateStyle = 'SQL, DMY'; SET TimeZone = 'Asia/Tokyo';"
		  . drift_call(@item, q{condition => $$at = '02/01/2020 09:00'$$})),
	'item 1 0 0',
	"literals mean what they do in the caller's session");
is( drift(
		$pub, @item,
		q{condition => format('now() = %L AND current_setting(''port'') = %L AND id = 50',
		                      now(), current_setting('port'))}),
	'item 1 0 0',
	'stable expressions are evaluated once, on the publisher');
is(drift($pub, @item, q{condition => $$id = 50 AND note <> '; %s \' -- comment$$}),
	'item 1 0 0', 'a condition may hold punctuation and a comment');

# Transactions.
is($pub->sql('BEGIN;' . drift_call() . ';' . drift_call() . '; COMMIT'),
	"$all\n$all", 'several calls in one transaction');
fails_with($pub, 'BEGIN; DELETE FROM item WHERE id = 9;' . $_,
	qr/item|written/, qr/\S/, 'a transaction that has written the table is refused')
  for drift_call(), resync_call();

my $writer = $pub->session('BEGIN; DELETE FROM item WHERE id > 90');
is(drift($pub), $all, "another's open transaction neither shows nor holds it up");
$writer->quit;

# Lag.
$pub->pause_subscription;
$pub->sql('DELETE FROM item WHERE id = 99');
is(drift($pub, "'{keyless}'"), 'keyless 1 2 0', 'while paused, a table with nothing pending');
fails_with($pub, $_, qr/item/, qr/resume_subscription/, 'but not one with pending changes')
  for drift_call(), resync_call('dry_run => true'), "$rows('s', 'item')";
is($pub->status('state'), 'paused', 'the subscription stays paused');
is($sub->sql('SELECT count(*) FROM item WHERE id = 99'), 1, 'and nothing was delivered');
$pub->call('resume_subscription', 's');

my $lock = $sub->session('BEGIN; LOCK item');
$pub->sql('DELETE FROM item WHERE id = 98');
my ($finish) = in_background($pub, drift_call());
ok($pub->wait_for('SELECT subscription, operation FROM replicate.progress', 's|validation'),
	'a validation shows in the progress');
$lock->quit;
is($finish->(), $all, 'it waits for a subscriber that lags');

# A subscriber that lacks something.
for my $fault (
	[ table => 'keyless', 'ALTER TABLE %s RENAME TO %s' ],
	[ column => 'id', 'ALTER TABLE part RENAME %s TO %s' ])
{
	my ($what, $name, $rename) = @$fault;

	$damaged = $sub->contents;
	$sub->sql(sprintf $rename, $name, 'misplaced');
	fails_with($pub, $_, qr/\b$name\b/, qr/\S/, "a missing $what is named")
	  for drift_call(), resync_call();
	$sub->sql(sprintf $rename, 'misplaced', $name);
	is_deeply($sub->contents, $damaged, 'and nothing changes');
	is($pub->status('state'), 'replicating', 'nor does the subscription stop');
}

# Values that a careless digest takes for equal.
($pub, $sub) = replicated_pair(
	$publisher, $subscriber, 'alike', q{
	CREATE TABLE alike (id int PRIMARY KEY, a text, b text, n numeric, f float8, j json);
	INSERT INTO alike SELECT g, 'ab', 'c', 1.0, 0.3, '{"a":1}' FROM generate_series(1, 9) g;
	UPDATE alike SET a = NULL WHERE id IN (2, 3);
	UPDATE alike SET b = id WHERE id IN (7, 8);
});
$sub->sql(
	q{
	UPDATE alike SET a = 'a', b = 'bc' WHERE id = 1;
	UPDATE alike SET a = '' WHERE id = 2;
	UPDATE alike SET a = b, b = a WHERE id = 3;
	UPDATE alike SET n = 1.00 WHERE id = 4;
	UPDATE alike SET f = 0.1::float8 + 0.2 WHERE id = 5;
	UPDATE alike SET j = '{"a": 1}' WHERE id = 6;
	UPDATE alike SET b = 15 - id WHERE id IN (7, 8);
});
is(drift($pub), 'alike 0 0 8', 'moved, swapped and nearly equal values differ');

$sub->sql('ALTER TABLE alike ALTER id TYPE bigint, ALTER a TYPE varchar(9)');
is(resync($pub), 'alike 0 0 8', "a column's wider type is no difference");
is_mended($pub, $sub, 'the values are mended exactly');

done_testing();
