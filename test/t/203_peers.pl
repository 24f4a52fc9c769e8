# Peers, which all send their changes to each other.
use strict;
use warnings FATAL => 'all';

use PostgreSQL::Test::Utils;
use Replicate::Test;
use Replicate::Writers;
use Test::More;

my ($server, $skewed) = map { start_publisher($_) } qw(server skewed);
my $schema = q{
	CREATE TABLE item (id int PRIMARY KEY, note text, code text UNIQUE);
	INSERT INTO item SELECT generate_series(1, 9), 'old';
	CREATE TABLE event (id bigserial PRIMARY KEY, node text DEFAULT current_database());
	CREATE TABLE hot (id int PRIMARY KEY, event bigint);
	INSERT INTO hot SELECT generate_series(1, 5);
};
my $items = "SELECT string_agg(concat_ws(':', id, note, code), ' ' ORDER BY id) FROM item";
my @all = my ($one, $two) = mesh('peer', $schema, $server, $server);

my $script = PostgreSQL::Test::Utils::tempdir() . '/load.sql';
append_to_file($script,
	"WITH e AS (INSERT INTO event DEFAULT VALUES RETURNING id) UPDATE hot SET event = e.id FROM e WHERE hot.id = 1 + e.id % 5;\n"
);
my @loads = map { $_->start_pgbench('-c', 1, '-R', 100, '-f', $script) } @all;
$one->wait_for('SELECT count(DISTINCT node) FROM event', 2);
my $three = writable($skewed, 'peer3');
my $obstacle = $one->session('BEGIN; LOCK replicate.writer_links IN SHARE MODE');
$two->sql(add_peer_call($three));
$two->wait_for("SELECT state = 'announcing' FROM replicate.writer_links WHERE name = 'peer3'");
fails_with(
	$three,
	'DELETE FROM hot',
	qr/joining or leaving/,
	qr/wait_for_sync/, 'a write while joining');
$obstacle->quit;
$two->sync('peer3');
$three->sql('INSERT INTO event DEFAULT VALUES; UPDATE hot SET event = 0');
$_->kill_kill for @loads;
$one->stop_pgbench($loads[0]);
push @all, $three;
agree(
	\@all, 'SELECT count(DISTINCT node) FROM event',
	3, 'a third peer joins while the others are written');
is( $_->sql(
		"SELECT count(*) FROM replicate.nodes WHERE takes_writes; SELECT count(*) FROM replicate.conflicts WHERE table_name ~ 'event'"
	),
	"3\n0",
	"$_->{name} knows all, and no serial key has collided") for @all;

conflicts_of($_, 'id') for @all;
apart(
	\@all,
	$one => q{
		INSERT INTO item VALUES (30, 'one'), (32, 'one'); UPDATE item SET code = 'taken' WHERE id = 32;
		UPDATE item SET note = 'one' WHERE id IN (2, 3); DELETE FROM item WHERE id IN (4, 5);
		UPDATE item SET id = 31 WHERE id = 6},
	$two => q{
		INSERT INTO item VALUES (30, 'two', NULL), (33, 'two', 'taken');
		UPDATE item SET note = 'two' WHERE id IN (2, 4, 6); DELETE FROM item WHERE id IN (3, 5)});
agree(
	\@all,
	"$items WHERE id NOT IN (1, 7, 8, 9)",
	'2:two 4:two 6:two 30:two 31:old 33:two:taken',
	'the last change wins every kind of conflict');
is( conflicts_of($one,
		"key ->> 'id', kind, local_row ->> 'note', remote_row ->> 'note', remote_node, rule") =~
	  s/\n32.*//r . "\n",
	<<~'END', 'the loser has the records');
	2|update_update|one|two|peer2|last
	3|update_delete|one||peer2|last
	4|update_delete||two|peer2|last
	6|update_delete||two|peer2|last
	30|insert_insert|one|two|peer2|last
	END
$one->sql(
	"SELECT replicate.resolve_conflict(id) FROM replicate.conflicts WHERE table_name ~ 'item' AND key ->> 'id' = '2'"
);
agree(\@all, "$items WHERE id = 2", '2:one', 'resolve_conflict reaches every peer');

# The second peer finds that the third's row loses a unique value, and is the first to tell the first.
$_->call('pause_subscription', 'peer3') for $one, $two;
$three->call('pause_subscription', $_) for qw(peer1 peer2);
$one->sql("INSERT INTO item VALUES (40, 'overtaken')");
$three->sql("INSERT INTO item VALUES (40, 'three', 'same')");
$two->sql("INSERT INTO item VALUES (41, 'two', 'same')");
$three->call('resume_subscription', 'peer2');
$one->wait_for("SELECT count(*) FROM item WHERE id = 40", 0);
$three->call('resume_subscription', 'peer1');
$_->call('resume_subscription', 'peer3') for $one, $two;
agree(
	\@all,
	"$items WHERE id >= 40; SELECT count(*) FROM replicate.conflicts WHERE local_row ->> 'note' = 'overtaken'",
	"41:two:same\n1",
	'a row that goes with the loser of a collision is recorded');

$three->sql(
	"SELECT replicate.advance_clock(replicate.next_stamp() + 3600e6::bigint, false);
	UPDATE item SET note = 'ahead' WHERE id = 1");
$three->sync('peer1');
$one->sql("UPDATE item SET note = 'after' WHERE id = 1");
agree(\@all, "$items WHERE id = 1",
	'1:after', 'a later change beats that of a peer whose clock is an hour ahead');
is($two->sql(q{SELECT site FROM replicate.row_lineage('item', '{"id": 1}')}) =~ s/^$/peer1/r,
	'peer1', 'lineage');

apart(
	\@all,
	$one => "UPDATE item SET note = 'before' WHERE id = 7",
	$three => 'ALTER TABLE item ADD size int DEFAULT 7, ADD weight int;
		ALTER TABLE item ALTER size SET DEFAULT 0, ALTER weight SET DEFAULT 0; VACUUM FULL item;
		 CREATE TABLE later (id serial PRIMARY KEY);
		INSERT INTO later DEFAULT VALUES');
settle(@all);
$_->sql('INSERT INTO later DEFAULT VALUES') for @all;
$two->sql('UPDATE item SET size = 8 WHERE id = 8');
agree(\@all,
	'SELECT note, size FROM item WHERE id IN (7, 8) ORDER BY id; SELECT count(*) FROM later',
	"before|7\nold|8\n4", 'DDL on one peer reaches all');
fails_with($two, $_->[0], $_->[1], $_->[2], $_->[0])
  for [
	'ALTER TABLE hot ALTER event TYPE numeric USING event * 100',
	qr/cannot compute new values/, qr/UPDATE/
  ],
  [
	'ALTER TABLE hot DROP CONSTRAINT hot_pkey, ADD PRIMARY KEY (id, event)',
	qr/cannot change the primary key/,
	qr/new table/
  ],
  [
	'BEGIN; ALTER TABLE hot RENAME TO cold; CREATE TABLE hot (id int)',
	qr/cannot reuse the name public.hot/,
	qr/try again/
  ],
  [ 'ALTER TABLE hot DROP event, ADD event text', qr/cannot reuse the name event/, qr/try again/ ];
$two->sql('ALTER TABLE hot DROP event');
$one->sql('CREATE SEQUENCE tiny MAXVALUE 3 CYCLE');
$one->sync('peer2');
like(
	$two->error("SELECT nextval('tiny')"),
	qr/reached maximum/,
	'a sequence gives no values without a range');
$one->sql('DROP SEQUENCE tiny');
$one->sync($_) for qw(peer2 peer3);
fails_with($two, 'TRUNCATE later', qr/cannot truncate/, qr/DELETE/, 'TRUNCATE');
fails_with(
	$two,
	'ALTER TABLE item ADD r float DEFAULT random()',
	qr/cannot compute new values/,
	qr/UPDATE/, 'a volatile default');
fails_with(
	$two,
	'CREATE TABLE loose (n int); INSERT INTO loose VALUES (1)',
	qr/has no primary key/,
	qr/Give/, 'a new table without a key');
$two->sql('DROP TABLE loose');
$two->sync($_) for qw(peer1 peer3);
fails_with(
	$one,
	"SELECT replicate.drop_subscription('peer2')",
	qr/is a peer's/,
	qr/drop_peer/, 'dropping one direction');
fails_with(
	$one,
	"SELECT replicate.reinitialize('peer2')",
	qr/cannot start over/,
	qr/nosync/, 'starting over');

my $drift = "SELECT sum(missing + extra + different) FROM replicate.validate('peer2')";
$two->call('pause_subscription', 'peer1');
$two->sql("UPDATE item SET note = 'unsent' WHERE id = 8");
is($one->sql($drift), 0, 'a change on its way is no drift');
$two->sql(
	"SELECT set_config('replicate.receiving_from', min(node)::text, false) FROM replicate.writer_links;
	DELETE FROM item WHERE id = 9");
is($one->sql($drift), 1, 'a row that has drifted is');
$one->sql("SELECT count(*) FROM replicate.resync('peer2')");
$two->call('resume_subscription', 'peer1');
agree(\@all, "$items WHERE id IN (8, 9)", '8:unsent 9:old', 'resync mends only that');

wait_until(
	'the cleanup',
	sub {
		settle(@all);
		!grep { $_->sql('SELECT count(*) FROM replicate.row_versions') } @all;
	});
pass('versions and tombstones are cleaned up');
is($one->error('ALTER TABLE hot ADD event text'), '', 'and former names are free again');

$one->sql('CREATE TABLE child (id int PRIMARY KEY, hot int REFERENCES hot)');
settle($one);
apart(\@all, $one => 'DELETE FROM hot WHERE id = 1', $two => 'INSERT INTO child VALUES (1, 1)');
settle(@all);
is( $one->sql(
		"SELECT count(*) FROM replicate.validate('peer2', '{child}'); SELECT detail FROM replicate.history WHERE event = 'orphans'"
	),
	"1\n1 rows of table public.child break foreign key child_hot_fkey",
	'validation reports a child whose parent another peer has deleted');

$one->call('pause_subscription', 'peer2');
$one->sql('DELETE FROM child');
$one->wait_for(
	"SELECT count(*) > 0 FROM replicate.pending_transactions('peer2') p, replicate.browse_commands(p.lsn) WHERE operation = 'DELETE'"
);
$one->sql(
	"SELECT replicate.skip_transaction('peer2', max(lsn)) FROM replicate.pending_transactions('peer2');
	SELECT replicate.resume_subscription('peer2')");
$one->sync('peer2');
is($one->sql("SELECT deleted FROM replicate.apply_skipped('peer2')"), 1, 'a skip can be made good');

$two->call('pause_subscription', 'peer1');
$two->sql('DELETE FROM hot');
like(
	$one->error("SELECT replicate.drop_peer('p', 'peer2', timeout => '0')"),
	qr/could not take the last changes/,
	'a peer with unsent changes is not dropped, and goes on writing');
$two->call('resume_subscription', 'peer1');

$two->sql("UPDATE item SET note = 'parting' WHERE id = 9");
$one->call('drop_peer', 'p', 'peer2');
$two->sql("UPDATE item SET note = 'alone' WHERE id = 9");
$three->sql("UPDATE item SET note = 'stays' WHERE id = 8");
agree(
	[ $one, $three ],
	"$items WHERE id IN (8, 9)",
	'8:stays 9:parting',
	'a peer is dropped with all that it has written');
$three->sql(add_peer_call($two, init => 'nosync'));
$three->sync('peer2');
$_->sql('INSERT INTO later DEFAULT VALUES') for @all;
agree(
	\@all,
	"$items WHERE id IN (8, 9); SELECT count(*) FROM later",
	"8:stays 9:parting\n7",
	'and can join again');

done_testing;
