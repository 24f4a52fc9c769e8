# A subscriber's changes that cross the publisher's cascades, JSON nulls and DDL.
use strict;
use warnings FATAL => 'all';

use Replicate::Test;
use Replicate::Wait 'wait_until';
use Replicate::Writers;
use Test::More;

my $server = start_publisher;
my @all = my ($hub, $site) = hub_and_sites(
	$server, 'crossing', q{
	CREATE TABLE parent (id int PRIMARY KEY);
	CREATE TABLE child (id int PRIMARY KEY, parent bigint REFERENCES parent ON DELETE CASCADE);
	CREATE TABLE toy (id int PRIMARY KEY, child int REFERENCES child ON DELETE SET NULL);
	CREATE TABLE pet (id int PRIMARY KEY, child int REFERENCES child ON DELETE SET DEFAULT);
	CREATE TABLE doc (id int PRIMARY KEY, a jsonb, b jsonb);
	INSERT INTO parent VALUES (1), (2); INSERT INTO child VALUES (1, 1), (2, 2);
	INSERT INTO toy VALUES (1, 1), (2, 2); INSERT INTO pet TABLE toy;
	INSERT INTO doc VALUES (1, '1', '1')},
	{ tables => '{parent, child, toy, pet, doc}' }, [ $server, updates => 'queued' ]);
apart(\@all, $site => 'DELETE FROM parent', $hub => 'INSERT INTO child VALUES (3, 1)');
agree(
	\@all,
	'TABLE parent; TABLE child ORDER BY id; TABLE toy ORDER BY id; TABLE pet ORDER BY id',
	"1\n1|1\n3|1\n1|1\n2|\n1|1\n2|",
	'what has cascaded from a delete is taken back with it');
is( conflicts_of($hub, "table_name, key ->> 'id', kind"),
	join("\n", map { "public.$_|1|foreign_key" } qw(child parent pet toy)),
	'and recorded');

apart(
	\@all,
	$site => "UPDATE doc SET a = NULL, b = 'null'",
	$hub => "UPDATE doc SET a = 'null', b = NULL");
settle($hub);
$hub->sql('SELECT replicate.resolve_conflict(max(id)) FROM replicate.conflicts');
agree(\@all, 'TABLE doc', '1||null', 'resolve_conflict tells NULL from a JSON null');

fails_with(
	$hub,
	'ALTER TABLE toy ALTER id TYPE bigint USING id * 100',
	qr/cannot convert the values of table public.toy/,
	qr/UPDATE/, 'a conversion that a subscriber\'s change would miss');
fails_with($hub, "BEGIN; $_", qr/cannot reuse the name/, qr/try again/, $_)
  for 'ALTER TABLE doc RENAME a TO c; ALTER TABLE doc ADD a text',
  'ALTER TABLE doc RENAME TO paper; ALTER TABLE toy RENAME TO doc';
apart(
	\@all,
	$site => 'INSERT INTO doc VALUES (2)',
	$hub => 'ALTER TABLE doc RENAME TO paper; CREATE TABLE doc (LIKE paper INCLUDING ALL)');
settle($hub);
is($hub->sql('SELECT count(*) FROM paper; SELECT count(*) FROM doc'),
	"2\n0", 'a change does not go to an unpublished table that has taken the name');
wait_until(
	'the name to be free',
	sub {
		settle($hub);
		$hub->sql(q{SELECT replicate.uses_name('{"name": "public.doc"}')}) eq 'false';
	});
$hub->call('add_article', 'p', 'doc');
settle($hub);
$site->sql('INSERT INTO doc VALUES (3)');
agree(\@all, 'SELECT id FROM doc', 3, 'the name is free once the subscriber has confirmed');

retire($site);
$hub->sql('DELETE FROM doc');
$hub->wait_for("SELECT state = 'stopped' FROM replicate.status");
like(
	$hub->sql('SELECT last_error, hint FROM replicate.status'),
	qr/no longer has the extension.*CREATE EXTENSION.*nosync/s,
	'a node whose extension is dropped is named as the cause');

done_testing;
