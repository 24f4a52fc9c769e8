# Changes that meet a subscriber which someone else has written to.
use strict;
use warnings FATAL => 'all';

use Replicate::Test;
use Test::More;

my $publisher = start_publisher();
my $subscriber = start_subscriber();

my $schema = q{
	CREATE TABLE item (id int PRIMARY KEY, note text, code int UNIQUE, big text,
					   seat int UNIQUE DEFERRABLE);
	ALTER TABLE item ALTER big SET STORAGE EXTERNAL;
	INSERT INTO item SELECT g, 'old', g, NULL, g FROM generate_series(1, 5) g;
	UPDATE item SET big = repeat('x', 10000) WHERE id = 3;
};

# "mend" undoes "drift". "record" is the key of the row at stake, its note, and the remote note.
my @conflicts = (
	{
		name => 'an insert of a key that exists',
		kind => 'insert_exists',
		drift => "INSERT INTO item VALUES (10, 'local')",
		change => "INSERT INTO item VALUES (10, 'remote')",
		mend => 'DELETE FROM item WHERE id = 10',
		record => '10|local|remote',
	},
	{
		name => 'an update of a missing row',
		kind => 'update_missing',
		drift => 'DELETE FROM item WHERE id = 2',
		change => "UPDATE item SET note = 'remote' WHERE id = 2",
		mend => 'INSERT INTO item VALUES (2)',
		record => '2||remote',
	},
	{
		name => 'an update, with an unchanged TOAST value, of a missing row',
		kind => 'update_missing',
		drift => 'DELETE FROM item WHERE id = 3',
		change => "UPDATE item SET note = 'remote' WHERE id = 3",
		mend => "INSERT INTO item (id, big) VALUES (3, repeat('x', 10000))",
		record => '3||remote',
	},
	{
		name => 'a delete of a missing row',
		kind => 'delete_missing',
		drift => 'DELETE FROM item WHERE id = 4',
		change => 'DELETE FROM item WHERE id = 4',
		mend => 'INSERT INTO item VALUES (4)',
		record => '4||',
	},
	{
		name => 'an insert that trips a second unique index',
		kind => 'unique_violation',
		drift => "INSERT INTO item VALUES (97, 'local', 11)",
		change => "INSERT INTO item VALUES (11, 'remote', 11)",
		mend => 'DELETE FROM item WHERE id = 97',
		record => '97|local|remote',
	},
	{
		name => 'an update that trips a second unique index',
		kind => 'unique_violation',
		drift => "INSERT INTO item VALUES (98, 'local', 55)",
		change => "UPDATE item SET note = 'remote', code = 55 WHERE id = 5",
		mend => 'DELETE FROM item WHERE id = 98',
		record => '98|local|remote',
	},
	{
		# The server itself does not check these under session_replication_role = replica.
		name => 'an insert that trips a deferrable unique key',
		kind => 'unique_violation',
		drift => "INSERT INTO item (id, note, seat) VALUES (99, 'local', 12)",
		change => "INSERT INTO item (id, note, seat) VALUES (12, 'remote', 12)",
		mend => 'DELETE FROM item WHERE id = 99',
		record => '99|local|remote',
	});

my ($pub, $sub, @recorded);

# The conflict is in the second of three transactions that arrive together.
sub provoke
{
	my ($conflict) = @_;

	$sub->sql($conflict->{drift});
	$pub->backlog(
		"UPDATE item SET note = 'before' WHERE id = 1;
		 BEGIN; UPDATE item SET note = 'with' WHERE id = 1; $conflict->{change}; COMMIT;
		 UPDATE item SET note = 'after' WHERE id = 1");
	push @recorded, $conflict->{kind};
	return;
}

sub last_conflict
{
	return $pub->sql(
		"SELECT table_name::text ~ 'item', resolution, key->>'id', local_row->>'note',
		        remote_row->>'note'
		   FROM replicate.conflicts ORDER BY id DESC LIMIT 1");
}

($pub, $sub) = replicated_pair($publisher, $subscriber, 'repair', $schema);
for my $conflict (@conflicts)
{
	provoke($conflict);
	converges($pub, $sub, "$conflict->{name} is repaired", conflicts => "@recorded");
	is(last_conflict(), "t|repaired|$conflict->{record}", 'and recorded');
}

$pub->sql("ALTER SYSTEM SET replicate.conflict_retention = '1s'");
$publisher->restart;
ok($pub->wait_for('SELECT count(*) = 0 FROM replicate.conflicts'), 'old conflicts are removed');
$pub->sql('ALTER SYSTEM RESET replicate.conflict_retention; SELECT pg_reload_conf()');

@recorded = ();
($pub, $sub) = replicated_pair($publisher, $subscriber, 'stop', $schema, on_conflict => 'stop');
for my $conflict (@conflicts)
{
	provoke($conflict);
	stops_with($pub, qr/item/, $conflict->{name});
	is(last_conflict(), "t|stopped|$conflict->{record}", 'it is recorded');
	is($sub->sql('SELECT note FROM item WHERE id = 1'),
		'before', 'delivery stops just before its transaction');

	$sub->sql($conflict->{mend});
	$pub->call('resume_subscription', 's');
	converges($pub, $sub, 'and goes on once the row is mended', conflicts => "@recorded");
}

$pub->sql('DELETE FROM item WHERE id = 10');
$pub->sync;
provoke($conflicts[0]);
$pub->wait_for_state('stopped');
my $status = $pub->status('state, last_error, hint');
like($pub->error($pub->sync_call), qr/ERROR: .*item/s, 'wait_for_sync gives the cause');
$publisher->restart;
is($pub->status('state, last_error, hint'), $status, 'the last error survives a restart');

$pub->sql("SELECT replicate.alter_subscription('s', on_conflict => 'repair')");
$pub->call('resume_subscription', 's');
converges($pub, $sub, 'changing to repair gets past it', conflicts => "@recorded insert_exists");
is($pub->status('state, last_error, hint'), 'replicating||', 'the error is cleared');

done_testing();
