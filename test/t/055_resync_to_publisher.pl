# Bringing the subscriber's rows back to the publisher.
use strict;
use warnings FATAL => 'all';

use Replicate::Drift;
use Replicate::Test;
use Test::More;

my $publisher = start_publisher();
my $subscriber = start_subscriber();
my ($pub, $sub) = replicated_pair(
	$publisher, $subscriber, 'origin', q{
	CREATE TABLE parent (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, note text);
	CREATE TABLE child (id serial PRIMARY KEY, parent int REFERENCES parent);
	CREATE TABLE keyless (n int);
	INSERT INTO parent (note) VALUES ('one'), ('two'), ('three');
	INSERT INTO child (parent) VALUES (3);
	INSERT INTO keyless VALUES (1);
}, on_conflict => 'stop');
my $twin = Replicate::Database->create($subscriber, 'twin');
$pub->subscribe($twin, name => 'twin');
$pub->sync('twin');

my $back = "direction => 'to_publisher'";
my $parents = "SELECT string_agg(id || note, ' ' ORDER BY id) FROM parent";

$sub->sql(
	"INSERT INTO parent OVERRIDING SYSTEM VALUE VALUES (10, 'ten');
	 INSERT INTO child VALUES (20, 10);
	 INSERT INTO keyless VALUES (1), (1);
	 UPDATE parent SET note = 'local' WHERE id = 2;
	 DELETE FROM child WHERE parent = 3;
	 DELETE FROM parent WHERE id = 3");
my $before = $pub->contents;
my $only_there = 'child 1 0 0, keyless 2 0 0, parent 1 0 0';

is(resync($pub, $back, 'dry_run => true'), $only_there, 'a dry run reports');
fails_with($pub, resync_call("'{child}'", $back),
	qr/child_parent_fkey/, qr/\S/, 'a child without its parent is refused');
fails_with($pub, resync_call("'{parent}'", $back, 'remove => true'),
	qr/child_parent_fkey/, qr/\S/, 'and so is the removal of a parent without its child');
is_deeply($pub->contents, $before, 'none of which changes the publisher');

is(resync($pub, $back), $only_there, 'rows that only the subscriber has come back');
is($pub->sql($parents), '1one 2two 3three 10ten', 'nothing is overwritten or removed unasked');
is( drift($pub),
	'child 1 0 0, parent 1 0 1',
	'they do not arrive a second time where they came from');
converges($pub, $twin, 'but go on to the other subscriber', subscription => 'twin');

is(resync($pub, $back, 'overwrite => true'), 'parent 0 0 1', 'overwriting, when asked for');
is($pub->sql($parents), '1one 2local 3three 10ten', 'removes nothing');
is(resync($pub, $back, 'remove => true'), 'child 0 1 0, parent 0 1 0', 'removing, when asked for');
is( $pub->sql(
		"SELECT kind, resolution, remote_row->>'note' FROM replicate.conflicts
		  WHERE table_name = 'public.parent' ORDER BY id"),
	"different|resynced|two\nmissing|resynced|three",
	"the publisher's replaced and removed rows are kept");

is( $pub->sql(
		"INSERT INTO parent (note) VALUES ('next') RETURNING id > 10;
		 INSERT INTO child (parent) VALUES (10) RETURNING id > 20"),
	"t\nt",
	'sequences are beyond the rows that came back');

$sub->sql('INSERT INTO child VALUES (30, 1), (40, 1)');
is(resync($pub, "'{child}'", $back, "condition => 'id < 35'"), 'child 1 0 0', 'with a condition');
$pub->sql(
	'BEGIN;' . resync_call($back) . '; UPDATE child SET parent = 2 WHERE id IN (1, 30); COMMIT');
is_mended($pub, $sub, "what else the caller's transaction writes is delivered");
converges($pub, $twin, 'all three are equal', subscription => 'twin');

# What the publisher's constraints, and its other users, are owed.
($pub, $sub) = replicated_pair(
	$publisher, $subscriber, 'guarded', q{
	CREATE TABLE ranked (id int PRIMARY KEY, rank int UNIQUE DEFERRABLE);
	CREATE TABLE booked (id int PRIMARY KEY, span int4range, EXCLUDE USING gist (span WITH &&) DEFERRABLE);
	CREATE TABLE parent (id int PRIMARY KEY);
	CREATE TABLE child (id int PRIMARY KEY, parent int REFERENCES parent);
	CREATE TABLE plain (id int PRIMARY KEY);
	CREATE TABLE copies (n int);
	CREATE SEQUENCE not_theirs;
	CREATE TABLE theirs (id int PRIMARY KEY DEFAULT nextval('not_theirs'));
	CREATE ROLE tenant;
	ALTER TABLE theirs OWNER TO tenant;
	INSERT INTO ranked VALUES (1, 1);
	INSERT INTO parent VALUES (1);
	INSERT INTO copies SELECT 1 FROM generate_series(1, 5100);
});
$sub->sql(
	"UPDATE ranked SET id = 2;
	 INSERT INTO booked VALUES (1, '[1,2)');
	 INSERT INTO child VALUES (1, 1);
	 INSERT INTO plain VALUES (1);
	 INSERT INTO theirs VALUES (1000);
	 TRUNCATE copies;
	 INSERT INTO copies VALUES (1)");

$before = $pub->contents;
fails_with($pub, resync_call("'{ranked}'", $back),
	qr/ranked_rank_key/, qr/condition/, 'a duplicate under a deferrable key is refused');
fails_with($pub, resync_call("'{booked}'", $back),
	qr/booked_span_excl/, qr/diff/, 'and so is a deferrable exclusion constraint');
fails_with(
	$pub,
	'BEGIN ISOLATION LEVEL REPEATABLE READ; ' . resync_call("'{plain}'", $back),
	qr/READ COMMITTED/,
	qr/\S/, 'and a snapshot that may be old');
is_deeply($pub->contents, $before, 'the refusals change nothing');

my $open = $pub->session('BEGIN; ' . resync_call("'{child}'", $back));
my $delete = $pub->start_sql(
	'DO $$ BEGIN DELETE FROM parent; EXCEPTION WHEN foreign_key_violation THEN END $$');
ok($pub->blocked_pid, 'deleting the parent of a row that is coming back waits');
$open->query_safe('COMMIT');
$delete->finish or die 'the delete failed';
is($pub->sql('SELECT count(*) FROM child JOIN parent ON parent.id = child.parent'),
	1, 'and leaves no orphan');

$open->query_safe('BEGIN; ' . resync_call("'{plain}'", $back));
my ($forward, $forward_pid) = in_background($pub, resync_call("'{plain}'"));
is($pub->blocked_pid, $forward_pid, 'a resync of the subscriber waits for rows on their way back');
$open->query_safe('COMMIT');
$open->quit;
is($forward->(), '', 'and then finds nothing extra');
is($_->sql('TABLE plain'), 1, 'so each side has the row') for $pub, $sub;

$pub->sql('GRANT EXECUTE ON FUNCTION replicate.resync TO tenant');
is($pub->sql('SET SESSION AUTHORIZATION tenant; ' . resync_call("'{theirs}'", $back)),
	'theirs 1 0 0', 'an owner brings a row back');
is($pub->sql('SELECT last_value, is_called FROM not_theirs'),
	'1|f', 'without moving a sequence that it has no rights on');

is( resync($pub, "'{copies}'", $back, 'remove => true'),
	'copies 0 5099 0',
	'more surplus copies than a batch holds are reported');
is($pub->sql('SELECT count(*) FROM copies'), 1, 'and all removed');

done_testing();
