# What resync writes and leaves alone, on tables of many kinds.
use strict;
use warnings FATAL => 'all';

use Replicate::Drift;
use Replicate::Test;
use Test::More;

my $publisher = start_publisher();
my $subscriber = start_subscriber('subscriber', 'track_commit_timestamp = on');

my ($pub, $sub) = replicated_pair(
	$publisher, $subscriber, 'plain', q{
	CREATE TABLE item (id int PRIMARY KEY, note text);
	CREATE TABLE other (id int PRIMARY KEY);
	INSERT INTO item SELECT g, 'note' FROM generate_series(1, 1000) g;
	INSERT INTO other VALUES (1);
});
$sub->sql(
	"ALTER TABLE item ADD mine text DEFAULT 'default';
	 UPDATE item SET mine = 'was ' || id;
	 DELETE FROM item WHERE id = 1;
	 UPDATE item SET note = 'local' WHERE id = 2;
	 INSERT INTO item VALUES (0, 'extra', 'was 0');
	 DELETE FROM other");

my $damaged = $sub->contents;
is(resync($pub, 'dry_run => true'), 'item 1 1 1, other 1 0 0', 'a dry run reports');
is_deeply($sub->contents, $damaged, 'and changes nothing');

my $locks = $pub->session('BEGIN; SELECT count(*) FROM (SELECT FROM item FOR UPDATE) locked');
my @untouched = ([ $pub, 'item' ], [ $sub, 'item WHERE id > 2' ]);
my @versions = map { row_versions(@$_) } @untouched;
is(resync($pub, "exclude => '{other}'"), 'item 1 1 1', "locks on the publisher's rows are no bar");
is_deeply([ map { row_versions(@$_) } @untouched ], \@versions,
	'only rows that differ are written');
$locks->quit;

is( $sub->sql('SELECT * FROM item WHERE id < 4 ORDER BY id'),
	"1|note|default\n2|note|was 2\n3|note|was 3",
	"the subscriber's own column survives");
is( $pub->sql(
		"SELECT table_name, key, kind, resolution, local_row->>'note', local_row->>'mine'
		   FROM replicate.conflicts WHERE local_row IS NOT NULL ORDER BY key"),
	qq{public.item|{"id": 0}|extra|resynced|extra|was 0\n}
	  . 'public.item|{"id": 2}|different|resynced|local|was 2',
	'removed and replaced rows are kept');
is(drift($pub), 'other 1 0 0', 'an excluded table is left');
is(resync($pub, "tables => '{other}'"), 'other 1 0 0', 'until it is chosen');
is(resync($pub), '', 'then nothing is left to do');
$sub->sql('ALTER TABLE item DROP mine');

# Rows 1 and 2 match on one side each, 3 and 5 on the only side that has them, 4 and 6 on neither.
$pub->sql(
	"UPDATE item SET note = 'chosen' WHERE id IN (1, 3); DELETE FROM item WHERE id IN (5, 6)");
$pub->sync;
$sub->sql(
	"UPDATE item SET note = CASE id WHEN 2 THEN 'chosen' ELSE 'local' END WHERE id IN (1, 2, 4);
	 DELETE FROM item WHERE id = 3;
	 INSERT INTO item VALUES (5, 'chosen'), (6, 'local')");
is(resync($pub, "'{item}'", q{condition => $$note = 'chosen'$$}), 'item 1 1 2', 'with a condition');
is( $sub->sql("SELECT string_agg(id || note, ' ' ORDER BY id) FROM item WHERE id < 7"),
	'1chosen 2note 3chosen 4local 6local',
	'rows that match on either side are mended, and no others');
resync($pub);

my $batches = 'SELECT count(*) FROM item WHERE id > 900 GROUP BY pg_xact_commit_timestamp(xmin)';
$sub->sql('DELETE FROM item WHERE id > 900');
resync($pub, 'batch_size => 10');
is($sub->sql("SELECT max(count) <= 10, sum(count) FROM ($batches) b"), 't|100', 'in batches');
$sub->sql('DELETE FROM item WHERE id > 900');
resync($pub);
is($sub->sql($batches), 100, 'a small table is mended whole');

$sub->sql('TRUNCATE item');
is(resync($pub, 'batch_size => 300'), 'item 998 0 0', 'an emptied subscriber is refilled');
is_mended($pub, $sub, 'with all rows');

my $twin = Replicate::Database->create($subscriber, 'twin');
$pub->subscribe($twin, name => 'twin');
$pub->sync('twin');
$sub->sql('DELETE FROM other');
$twin->sql('INSERT INTO other VALUES (2), (3)');
is( $pub->sql("SELECT * FROM replicate.resync(NULL, '{other}') ORDER BY subscription_name"),
	"public.other|1|0|0|s\npublic.other|0|0|2|twin",
	'all subscribers at once');
is_deeply([ $sub->contents, $twin->contents ], [ ($pub->contents) x 2 ], 'are mended');

# Each is mended in one batch, and with a batch for every row.
my @kinds = (
	{
		name => 'foreign keys',
		schema => q{
			CREATE TABLE parent (id int PRIMARY KEY, boss int REFERENCES parent, note text);
			CREATE TABLE child (id int PRIMARY KEY, parent int REFERENCES parent ON DELETE CASCADE);
			INSERT INTO parent VALUES (1, 2), (2, 1), (3, NULL);
			INSERT INTO child VALUES (1, 1), (2, 3)},
		damage => q{
			DELETE FROM parent WHERE id < 3;
			UPDATE parent SET note = 'local';
			INSERT INTO parent VALUES (4);
			INSERT INTO child VALUES (3, 4)},
		drift => 'child 1 1 0, parent 2 1 1',
	},
	{
		name => 'unique values that have changed hands',
		schema => q{
			CREATE TABLE seat (id int PRIMARY KEY, code int NOT NULL UNIQUE, tag text);
			CREATE UNIQUE INDEX ON seat (lower(tag)) WHERE tag <> '';
			INSERT INTO seat SELECT g, g, 'tag' || g FROM generate_series(1, 8) g},
		damage => q{
			DELETE FROM seat WHERE id < 8;
			INSERT INTO seat VALUES (1, 2, 'tag1'), (2, 3, 'tag2'), (3, 1, 'tag3'), (4, 4, 'TAG5'),
			                        (5, 5, 'TAG4'), (7, 7, 'tag7'), (9, 6, 'tag6')},
		drift => 'seat 1 1 5',
	},
	{
		name => 'a composite text key under another collation',
		schema => q{
			CREATE TABLE word (word text COLLATE "C", n int, note text, PRIMARY KEY (word, n));
			INSERT INTO word SELECT first || g, g % 3, 'note'
			  FROM unnest('{a,B,é,Z,_,"", "\"\\\\,"}'::text[]) first, generate_series(1, 1000) g},
		prepare => 'ALTER TABLE word ALTER word TYPE text COLLATE "und-x-icu"',
		damage => q{
			DELETE FROM word WHERE word IN ('a1', 'Z999', '"\,7');
			UPDATE word SET note = 'local' WHERE word IN ('é500', '_2');
			UPDATE word SET word = 'b3' WHERE word = 'B3'},
		drift => 'word 4 1 2',
	},
	{
		name => 'duplicates without a key or an equality',
		schema => q{
			CREATE TABLE bag (n int, doc json, spot point);
			INSERT INTO bag SELECT nullif(g % 3, 0), '{}', '(1,1)' FROM generate_series(1, 12) g},
		damage => q{
			DELETE FROM bag WHERE ctid IN (SELECT ctid FROM bag WHERE n = 1 LIMIT 3);
			INSERT INTO bag SELECT * FROM bag WHERE n IS NULL LIMIT 2;
			UPDATE bag SET doc = '[]' WHERE ctid = (SELECT min(ctid) FROM bag WHERE n = 2)},
		drift => 'bag 4 3 0',
	},
	{
		name => 'identity, generated, array and out-of-line columns',
		schema => q{
			CREATE TYPE mood AS ENUM ('calm', 'cross');
			CREATE TABLE "Odd one" (id int PRIMARY KEY, "No." int GENERATED ALWAYS AS IDENTITY,
			                        twice int GENERATED ALWAYS AS (2 * id) STORED, moods mood[], big text);
			ALTER TABLE "Odd one" ALTER big SET STORAGE EXTERNAL;
			INSERT INTO "Odd one" (id, moods, big)
			SELECT g, '{{calm},{cross}}', repeat('x', 10000) FROM generate_series(1, 4) g},
		damage => q{
			DELETE FROM "Odd one" WHERE id = 1;
			UPDATE "Odd one" SET big = big || 'y' WHERE id = 2;
			DELETE FROM "Odd one" WHERE id = 3;
			INSERT INTO "Odd one" OVERRIDING SYSTEM VALUE VALUES (3, 99)},
		drift => '"Odd one" 1 0 2',
	});

for my $number (keys @kinds)
{
	my $kind = $kinds[$number];

	($pub, $sub) = replicated_pair($publisher, $subscriber, "kind$number", $kind->{schema});
	$sub->sql($kind->{prepare}) if $kind->{prepare};
	for my $size (5000, 1)
	{
		$sub->sql($kind->{damage});
		is(drift($pub), $kind->{drift}, "$kind->{name}: found");
		my $result = resync($pub, "batch_size => $size");
		is($result, $kind->{drift}, "$kind->{name}: reported") if $size > 1;
		is_mended($pub, $sub, "$kind->{name}: mended in batches of $size");
	}
}

# A subscription that a conflict has stopped.
($pub, $sub) = replicated_pair(
	$publisher, $subscriber, 'stopped', q{
	CREATE TABLE item (id int PRIMARY KEY, note text);
	CREATE TABLE other (LIKE item INCLUDING ALL);
	INSERT INTO item VALUES (1, 'one'), (2, 'two');
}, on_conflict => 'stop');
$sub->sql("INSERT INTO item VALUES (3, 'local'); DELETE FROM item WHERE id < 3");
$pub->sql(
	"INSERT INTO item VALUES (3, 'three');
	 INSERT INTO other VALUES (1, 'behind the conflict');
	 UPDATE item SET note = 'uno' WHERE id = 1");
$pub->wait_for_state('stopped');
fails_with($pub, drift_call(), qr/item/, qr/resync/, 'its backlog is not taken for drift');
fails_with($pub, resync_call("'{other}'"),
	qr/item/, qr/\S/, 'the conflict of a table that is not chosen stands');
is($sub->sql('TABLE item'), '3|local', 'and that table is left alone');

is(resync($pub), 'item 2 0 1', 'resync repairs the backlog, mends the rest and counts both');
is($pub->status('state, last_error'), 'replicating|', 'the subscription runs again');
$pub->sql("INSERT INTO item VALUES (4, 'four')");
$pub->sync;
is_deeply($sub->contents, $pub->contents, 'and delivers');

$sub->sql('DELETE FROM item WHERE id = 4');
$pub->sql('DELETE FROM item WHERE id = 4');
stops_with($pub, qr/item/, 'the next conflict');

done_testing();
