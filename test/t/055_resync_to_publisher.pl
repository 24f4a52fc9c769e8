# Bringing the subscriber's rows back to the publisher.
use strict;
use warnings FATAL => 'all';

use Replicate::Drift;
use Replicate::Test;
use Test::More;

my $subscriber = start_subscriber();
my ($pub, $sub) = replicated_pair(
	start_publisher(), $subscriber, 'origin', q{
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

done_testing();
