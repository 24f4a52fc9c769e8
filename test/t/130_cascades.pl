# A subscriber that publishes on.
use strict;
use warnings FATAL => 'all';

use Replicate::Backlog;
use Replicate::Drift;
use Replicate::Schema;
use Replicate::Test;
use Test::More;

my @nodes = (start_publisher('first'), start_publisher('middle'), start_subscriber('last'));
my ($first, $middle, $final) = map { Replicate::Database->create($_, 'chain') } @nodes;

$first->sql(
	q{
	CREATE EXTENSION replicate;
	CREATE ROLE app;
	GRANT CREATE ON SCHEMA public TO app;
	CREATE TABLE item (id serial PRIMARY KEY, note text);
	INSERT INTO item (note) SELECT 'initial' FROM generate_series(1, 100);
});
$_->sql('CREATE ROLE app; GRANT CREATE ON SCHEMA public TO app') for $middle, $final;
$first->publish;
$first->subscribe($middle);
$first->sync;
$middle->sql('CREATE EXTENSION replicate');
$middle->publish;
$middle->subscribe($final);

sub arrives
{
	my ($test_name, $script) = @_;

	$first->sql($script);
	$first->sync;
	is_deeply($middle->contents, $first->contents, "$test_name: in the middle");
	return mirrors($middle, $final, $test_name);
}

arrives('rows', q{INSERT INTO item (note) VALUES ('new'); DELETE FROM item WHERE id < 10});
arrives('TRUNCATE', q{TRUNCATE item; INSERT INTO item (note) VALUES ('after')});
arrives(
	'new objects', q{
	CREATE TYPE mood AS ENUM ('low');
	CREATE TABLE keyless (m mood, n int);
	INSERT INTO keyless VALUES ('low', 1), ('low', 2);
	UPDATE keyless SET n = 3 WHERE n = 1;
	CREATE TABLE drawn AS SELECT g, random() FROM generate_series(1, 20) g;
	CREATE VIEW moods AS SELECT m FROM keyless;
	CREATE INDEX CONCURRENTLY ON item (note);
});
arrives(
	'changed objects', q{
	ALTER TYPE mood ADD VALUE 'high';
	INSERT INTO keyless VALUES ('high', 4);
	ALTER TABLE item ADD added timestamptz DEFAULT now(), ADD luck float8 DEFAULT random();
	ALTER TABLE item ALTER luck TYPE text USING luck + random();
	ALTER TABLE item RENAME note TO remark;
	DROP TABLE drawn;
});
arrives(
	"an owner's code", q{
	SET ROLE app;
	CREATE FUNCTION is_fine(int) RETURNS boolean LANGUAGE plpgsql AS 'BEGIN RETURN $1 > 0; END';
	CREATE TABLE owned (id int PRIMARY KEY CHECK (is_fine(id))) PARTITION BY RANGE (id);
	CREATE TABLE owned_all PARTITION OF owned DEFAULT;
	INSERT INTO owned VALUES (1), (2);
	ALTER TABLE owned ADD n int DEFAULT 7;
	UPDATE owned SET n = 8 WHERE id = 1;
});

my $last_id = 'SELECT last_value FROM item_id_seq';
$first->sql(q{INSERT INTO item (remark) SELECT 'more' FROM generate_series(1, 100)});
$_->sync for $first, $middle;
cmp_ok($final->sql($last_id), '>=', $final->sql('SELECT max(id) FROM item'), 'sequences');

$middle->sql(q{DELETE FROM item WHERE remark = 'after'});
arrives('a repair', q{UPDATE item SET luck = 'repaired' WHERE remark = 'after'});
is($first->sql('SELECT count(*) FROM replicate.conflicts'), 1, 'which was needed');

$middle->sql(q{UPDATE item SET remark = 'damaged'});
arrives('a resync', q{SELECT replicate.resync('s')});

# Each level is checked and mended by itself, and passes on what is mended above it.
sub level
{
	$_->sync for $first, $middle;
	return;
}

$final->sql(q{UPDATE item SET remark = 'damaged' WHERE id = (SELECT min(id) FROM item)});
is(drift($first) . '/' . drift($middle), '/item 0 0 1', 'validation finds drift at its own level');
is(resync($middle), 'item 0 0 1', 'where a resync mends it');

for my $case ([ 'the first', $first ], [ 'the second', $middle ])
{
	my ($which, $db) = @$case;
	my $count = 'SELECT count(*) FROM keyless';

	$db->pause_subscription;
	$first->sql(q{INSERT INTO keyless VALUES ('low', 5)});
	my $lsn = wait_until('the transaction', sub { pending($db, 'lsn') });
	is($db->status('state, pending_transactions'), 'paused|1', "$which level has its own status");
	$db->call('skip_transaction', 's', $lsn);
	$db->call('resume_subscription', 's');
	level();
	is($final->sql($count), $first->sql($count) - 1, 'what it skips does not get to the end');
	is(make_good($db), 'keyless 1 0 0', 'until it is made good');
	level();
	is_deeply($final->contents, $first->contents, 'and then does');
	is($db->sql("SELECT subscription, delivery_latency IS NOT NULL FROM replicate.trace('p')"),
		's|t', 'and it can be traced');
}

$middle->sql(q{DELETE FROM keyless});
$first->call('reinitialize', 's');
level();
is_deeply($final->contents, $first->contents, 'what a reinitialization mends is passed on');

# The other ways to begin, while changes come from above.
$nodes[1]->backup('middle');
my $copy = PostgreSQL::Test::Cluster->new('copy');
$copy->init_from_backup($nodes[1], 'middle');
$copy->start;
my $restored = Replicate::Database->new($copy, 'chain');
$middle->call('drop_subscription', 's');
$first->sql(q{DELETE FROM item WHERE id % 2 = 0});
$middle->subscribe($final, init => 'nosync');
$middle->subscribe($restored, init => 'backup', name => 'restored');
$first->sql(q{UPDATE item SET remark = 'late'});
level();
$middle->sync('restored');
is_deeply($final->contents, $first->contents, "init => 'nosync' below a subscriber");
is_deeply($restored->contents, $first->contents, "init => 'backup' of a subscriber that publishes");
$copy->stop('immediate');

done_testing();
