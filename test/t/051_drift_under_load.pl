# Under pgbench, validation raises no false alarm and counts damage exactly, and resync mends it.
use strict;
use warnings FATAL => 'all';

use List::Util qw(shuffle);
use PostgreSQL::Test::Utils;
use Replicate::Drift;
use Replicate::Test;
use Test::More;

my $seed = seed_random();
my $publisher = start_publisher();
my ($pub, $sub) = replicated_pair(
	$publisher, start_subscriber(), 'bank', q{
	CREATE TABLE account (id int PRIMARY KEY, balance int);
	CREATE TABLE pgbench_history (account int, delta int);
	INSERT INTO account SELECT g, 0 FROM generate_series(1, 10000) g;
	INSERT INTO pgbench_history SELECT -g, 0 FROM generate_series(1, 100) g, generate_series(1, 2);
});

# The load keeps to even IDs, and the damage to the odd ones between them, so that it stays as made.
my $script = $publisher->basedir . '/load.sql';
append_to_file(
	$script, q{
	\set id 2 * random(1, 5000)
	\set other 2 * random(1, 5000)
	BEGIN;
	INSERT INTO account VALUES (:id, 1) ON CONFLICT (id) DO UPDATE SET balance = account.balance + 1;
	INSERT INTO pgbench_history VALUES (:id, 1);
	COMMIT;
	DELETE FROM account WHERE id = :other;
});
my $load = $pub->start_pgbench('-f', $script, '--rate=500', "--random-seed=$seed");
$sub->wait_for_history(100);

my $validation = drift_call();
my @alarms = map { $pub->sql("$validation;" x 10) } 1 .. 20;
is(join('', @alarms) =~ s/\n//gr, '', '200 validations raise no false alarm');
is($pub->sql("SELECT count(*) FROM replicate.validations WHERE table_name = 'public.account'"),
	200, 'all of them are kept');
cmp_ok($pub->sql('SELECT count(DISTINCT publisher_rows) FROM replicate.validations'),
	'>', 200, 'and the tables changed between them');

for my $round (1 .. 4)
{
	my @ids = shuffle map { 2 * $_ - 1 } 1 .. 5000;
	my ($missing, $different) = map { [ splice @ids, 0, 1 + int rand 4**$round ] } 1 .. 2;
	my $extra = [ map { $_ % 4 == 1 ? -$_ : 10000 + $_ } splice @ids, 0, 1 + int rand 4**$round ];
	my ($lost, $doubled) = map { 1 + int rand 50 } 1 .. 2;

	local $" = ',';
	$sub->sql(
		"DELETE FROM account WHERE id IN (@$missing);
		 UPDATE account SET balance = -1 WHERE id IN (@$different);
		 INSERT INTO account SELECT unnest(ARRAY[@$extra]), 0;
		 DELETE FROM pgbench_history WHERE account BETWEEN -$lost AND -1;
		 INSERT INTO pgbench_history SELECT -50 - g, 0 FROM generate_series(1, $doubled) g");
	my $damage = sprintf 'account %d %d %d, pgbench_history %d %d 0',
	  (map { scalar @$_ } $missing, $extra, $different), 2 * $lost, $doubled;

	is(drift($pub), $damage, "round $round: the damage is counted exactly");
	is( $pub->sql("SELECT key->'id' FROM replicate.diff('s', 'account') ORDER BY 1"),
		join("\n", sort { $a <=> $b } @$missing, @$extra, @$different),
		'diff names its rows');
	is(resync($pub, 'batch_size => ' . (20 + int rand 100)), $damage, 'resync mends just those');
}
$pub->stop_pgbench($load);
is_mended($pub, $sub, 'both sides are equal, and delivery met no conflict');

# Here the rows change between their comparison and their batch.
$sub->sql('UPDATE account SET balance = -1');
$load = $pub->start_pgbench('-f', $script, "--random-seed=$seed");
resync($pub, 'batch_size => 500');
$pub->stop_pgbench($load);
is_mended($pub, $sub, 'rows that are being written to are mended too');

done_testing();
