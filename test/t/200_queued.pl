# Subscribers whose writes are queued for the publisher.
use strict;
use warnings FATAL => 'all';

use Replicate::Test;
use Replicate::Writers;
use Test::More;

my $server = start_publisher;
my $schema = q{
	CREATE TABLE item (id serial PRIMARY KEY, note text, code text UNIQUE);
	INSERT INTO item (note) SELECT 'old' FROM generate_series(1, 9);
	CREATE TABLE part (id int PRIMARY KEY, item int REFERENCES item);
	CREATE TABLE wide (id int PRIMARY KEY, n int, twice int GENERATED ALWAYS AS (2 * n) STORED, body text);
	ALTER TABLE wide ALTER body SET STORAGE EXTERNAL;
};
my $items = "SELECT string_agg(concat_ws(':', id, note, code), ' ' ORDER BY id) FROM item";
my @all = my ($hub, $one, $two) =
  hub_and_sites($server, 'queued', $schema, {}, ([ $server, updates => 'queued' ]) x 2);

$one->sql(
	"UPDATE item SET note = 'one' WHERE id = 1; DELETE FROM item WHERE id = 9;
	INSERT INTO wide VALUES (1, 1, DEFAULT, repeat('x', 9000)); UPDATE wide SET n = 2");
$two->sql("INSERT INTO item VALUES (20, 'two'); UPDATE item SET id = 21 WHERE id = 8");
agree(
	\@all,
	"$items WHERE id NOT BETWEEN 2 AND 7; SELECT twice, length(body) FROM wide",
	"1:one 20:two 21:old\n4|9000",
	'writes reach the publisher and the other subscriber');
is(conflicts_of($hub, 'kind'), '', 'without a conflict');
is( $hub->sql('SELECT node, role, takes_writes FROM replicate.nodes ORDER BY 1'),
	"publisher|publisher|t\nqueued1|subscriber|t\nqueued2|subscriber|t",
	'the nodes are listed');

apart(
	\@all,
	$one => q{
		INSERT INTO item VALUES (30, 'site');
		UPDATE item SET note = 'site' WHERE id IN (2, 3);
		DELETE FROM item WHERE id IN (4, 5);
		UPDATE item SET id = 31 WHERE id = 6;
		INSERT INTO item VALUES (32, 'site', 'taken');
		INSERT INTO part VALUES (1, 7);
		DELETE FROM item WHERE id = 20},
	$hub => q{
		INSERT INTO item VALUES (30, 'hub');
		UPDATE item SET note = 'hub' WHERE id IN (2, 4, 6);
		DELETE FROM item WHERE id IN (3, 5, 7);
		INSERT INTO item VALUES (33, 'hub', 'taken');
		INSERT INTO part VALUES (2, 20)});
agree(
	\@all,
	"$items; TABLE part",
	"1:one 2:hub 4:hub 6:hub 20:two 21:old 30:hub 31:old 33:hub:taken\n2|20",
	'the publisher wins every kind of conflict');
is(conflicts_of($hub, "key ->> 'id', kind, local_row ->> 'note', remote_row ->> 'note'") . "\n",
	<<~'END', 'each is recorded with both rows');
	2|update_update|hub|site
	3|update_delete||site
	4|update_delete|hub|
	6|update_delete|hub|
	20|foreign_key|two|
	30|insert_insert|hub|site
	32|unique_violation|hub|site
	1|foreign_key||
	END
is( $hub->sql(
		"SELECT local_node, remote_node, rule, resolution FROM replicate.conflicts WHERE kind = 'update_update'"
	),
	'publisher|queued1|publisher|local won',
	'and with the nodes and the rule');

$hub->sql(
	"SELECT replicate.resolve_conflict(id) FROM replicate.conflicts
	WHERE table_name = 'public.item' AND key ->> 'id' IN ('2', '3', '4', '32')");
agree(
	\@all,
	"$items WHERE id IN (2, 3, 4, 32, 33)",
	'2:site 3:site 32:site:taken',
	'resolve_conflict picks the loser after all');
fails_with(
	$hub,
	'SELECT replicate.resolve_conflict(0)',
	qr/does not exist/,
	qr/replicate.conflicts/, 'an unknown conflict');

$hub->sql("SELECT replicate.alter_article('p', 'item', resolver => 'subscriber')");
apart(
	\@all,
	$hub =>
	  "UPDATE item SET note = 'hub', code = 'new' WHERE id = 2; UPDATE item SET note = 'hub' WHERE id = 3",
	$two => "UPDATE item SET note = 'two' WHERE id = 3; INSERT INTO item VALUES (40, 'two', 'new')"
);
agree(
	\@all,
	"$items WHERE id IN (2, 3, 40)",
	'3:two 40:two:new',
	'the subscriber can be made to win');

$one->sql("UPDATE item SET code = CASE id WHEN 1 THEN 'a' ELSE 'b' END WHERE id IN (1, 3)");
settle($hub);
conflicts_of($hub, 'id');
$one->sql(
	"BEGIN; UPDATE item SET code = NULL WHERE id = 1; UPDATE item SET code = 'a' WHERE id = 3;
	SAVEPOINT s; DELETE FROM item WHERE id = 21; ROLLBACK TO s; UPDATE item SET code = 'b' WHERE id = 1; COMMIT"
);
agree(
	\@all,
	"$items WHERE id IN (1, 3, 21)",
	'1:one:b 3:two:a 21:old',
	'rows can swap unique values');

# Sequences
$hub->sql("SELECT setval('item_id_seq', 100)");
apart(\@all,
	map { $_ => "INSERT INTO item (note) SELECT 'serial' FROM generate_series(1, 50)" } @all);
agree(\@all, "SELECT count(*) FROM item WHERE note = 'serial'", 150, 'serial keys do not collide');
is(conflicts_of($hub, 'kind'), '', 'nor does any of that conflict');
my $range = 'SELECT int8range(low, high) FROM replicate.ranges';
my $first_range = $one->sql($range);
$one->sql("SELECT setval('item_id_seq', high - 5) FROM replicate.ranges");
settle($hub);
$one->wait_for("SELECT ($range) <> '$first_range'");
my $ranges = join ', ', $first_range, map { $_->sql($range) } @all;
$ranges =~ s/(\[.*?\))/'$1'::int8range/g;
is( $hub->sql(
		"SELECT count(*) FROM unnest(ARRAY[$ranges]) a, unnest(ARRAY[$ranges]) b WHERE a && b"),
	4,
	'a range that runs low is renewed, apart from all others');
fails_with(
	$hub,
	'ALTER SEQUENCE item_id_seq RESTART',
	qr/cannot restart/,
	qr/range/, 'restarting a shared sequence');

$hub->sql(
	"ALTER TABLE item ALTER id TYPE bigint; ALTER SEQUENCE item_id_seq AS bigint;
	SELECT setval('item_id_seq', high - 5) FROM replicate.ranges");
settle($hub);
is($hub->sql("SELECT nextval('item_id_seq')"),
	2**31, 'a sequence that is widened goes on past all ranges');

# DDL
apart(
	\@all,
	$one => "INSERT INTO item VALUES (50, 'before')",
	$hub => "ALTER TABLE item RENAME note TO remark; ALTER TABLE item ADD size int DEFAULT 7;
		CREATE TABLE later (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY)");
settle($hub);
$_->sql('INSERT INTO later DEFAULT VALUES') for @all;
agree(
	\@all, 'SELECT remark, size FROM item WHERE id = 50; SELECT count(*) FROM later',
	"before|7\n3", 'changes from before DDL arrive, and new tables take writes');
fails_with($one, 'TRUNCATE later', qr/cannot truncate/, qr/DELETE/, 'TRUNCATE on a subscriber');
$hub->sql('TRUNCATE later');
agree(\@all, 'SELECT count(*) FROM later', 0, 'TRUNCATE on the publisher');

# Validation
my $drift = "SELECT sum(missing + extra + different) FROM replicate.validate('queued1')";
$one->call('pause_subscription', 'queued1_upload');
$one->sql("UPDATE item SET remark = 'unsent' WHERE id = 1; INSERT INTO item VALUES (60, 'new')");
is($hub->sql($drift), 0, 'a change on its way is no drift');
$one->sql(
	"SELECT set_config('replicate.receiving_from', node::text, false) FROM replicate.writer_links;
	UPDATE item SET remark = 'drift' WHERE id = 3");
is($hub->sql($drift), 1, 'a row that has drifted is');
fails_with(
	$one,
	"SELECT replicate.resync('queued1_upload')",
	qr/cannot compare or mend/,
	qr/on the publisher/,
	'mending the publisher from a subscriber');
$hub->sql("SELECT count(*) FROM replicate.resync('queued1')");
$one->call('resume_subscription', 'queued1_upload');
agree(\@all, 'SELECT remark FROM item WHERE id IN (1, 3, 60) ORDER BY id',
	"unsent\ntwo\nnew", 'resync mends only that');

$one->call('pause_subscription', 'queued1_upload');
$one->sql("UPDATE item SET remark = 'skipped' WHERE id = 1");
$one->wait_for(
	"SELECT count(*) > 0 FROM replicate.pending_transactions('queued1_upload') p, replicate.browse_commands(p.lsn)
	WHERE new_row ->> 'remark' = 'skipped'");
$one->sql(
	"SELECT replicate.skip_transaction('queued1_upload', max(lsn)) FROM replicate.pending_transactions('queued1_upload');
	SELECT replicate.resume_subscription('queued1_upload')");
wait_until('the mending',
	sub { settle($hub); $one->sql('SELECT remark FROM item WHERE id = 1') eq 'unsent' });
is($one->sql('SELECT skipped FROM replicate.status'),
	0, 'a change that is skipped is taken back on its subscriber');

wait_until('the cleanup',
	sub { settle($hub); $one->sql('SELECT count(*) = 0 FROM replicate.row_versions') eq 't' });
pass('versions are cleaned up');

# Leaving
$two->call('pause_subscription', 'queued2_upload');
$two->sql("INSERT INTO later DEFAULT VALUES; UPDATE item SET remark = 'two' WHERE id = 1");
$hub->sql(
	"SELECT replicate.alter_article('p', 'item', resolver => ''); UPDATE item SET remark = 'hub' WHERE id = 1"
);
$hub->sql("SELECT replicate.alter_subscription('queued2', updates => 'none')");
$two->wait_for('SELECT NOT takes_writes FROM replicate.nodes WHERE is_local');
fails_with(
	$two,
	'DELETE FROM later',
	qr/joining or leaving/,
	qr/wait_for_sync/, 'a write while leaving');
$two->call('resume_subscription', 'queued2_upload');
agree(
	\@all, 'SELECT count(*) FROM later; SELECT remark FROM item WHERE id = 1',
	"1\nhub", 'a subscriber that stops writing loses nothing, and gets its last verdicts');

$one->call('drop_subscription', 'queued1_upload');
$one->sql("UPDATE item SET remark = 'astray' WHERE id = 1");
$hub->call('resume_subscription', 'queued1');
like(
	$hub->error($hub->sync_call('queued1')),
	qr/does not take changes/,
	'one that has cut its way back is not trusted');
$hub->call('reinitialize', 'queued1');
agree(\@all, 'SELECT remark FROM item WHERE id = 1', 'hub', 'until it has been compared');
$hub->call('drop_subscription', 'queued1');
$_->wait_for(
	'SELECT NOT EXISTS (TABLE replicate.writer_triggers) AND NOT EXISTS (TABLE replicate.publications)'
) for $one, $two;
pass('it is left without triggers and publication, like one that is dropped');

done_testing;
