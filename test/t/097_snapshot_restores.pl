# A refresh does not overwrite what a restored publisher has lost.
use strict;
use warnings FATAL => 'all';

use Replicate::Test;
use Test::More;

my $publisher = start_publisher('publisher', 'wal_level = replica');
my $subscriber = start_subscriber();
my ($pub, $sub) =
  database_pair($publisher, $subscriber, 'shop', 'CREATE TABLE item (id int PRIMARY KEY)');

$pub->publish(kind => 'snapshot');
$pub->subscribe($sub);
$pub->sync;

my $last_id = 0;

sub refreshes
{
	my ($test_name) = @_;

	$pub->sql('INSERT INTO item VALUES (' . ++$last_id . ')');
	$pub->call('synchronize', 's');
	return is_deeply($sub->contents, $pub->contents, $test_name);
}

refreshes('at first');
$publisher->restart;
refreshes('after a restart');
crash($publisher);
refreshes('after a crash');

$publisher->stop;
$publisher->backup_fs_cold('cold');
$publisher->start;
refreshes('after a backup');
my $held = $sub->contents;
my $lsn = $pub->sql('SELECT pg_current_wal_lsn()');

restore($publisher, 'cold');
$pub->wait_for("CREATE TEMP TABLE t (); SELECT pg_switch_wal() > '$lsn'");
fails_with($pub, "SELECT replicate.synchronize('s')",
	qr/does not/, qr/diff/, 'after a restore, although the LSN has overtaken');
$pub->sql("SELECT replicate.alter_subscription('s', schedule => '1 s')");
stops_with($pub, qr/restored or rewound/, 'a scheduled refresh');
is_deeply($sub->contents, $held, 'nothing is overwritten');

is( $pub->sql("SELECT kind, key FROM replicate.diff('s', 'item')"),
	qq{extra|{"id": $last_id}},
	'what only the subscriber has is listed');
$pub->sql("SELECT replicate.resync('s', direction => 'to_publisher')");
is_deeply($pub->contents, $held, 'and brought back');
$pub->call('reinitialize', 's');
refreshes('after reinitialize');

my $other = Replicate::Database->create($subscriber, 'other');
$pub->sql("SELECT replicate.alter_subscription('s', schedule => '0', dsn => '${\ $other->dsn }')");
converges($pub, $other, 'a subscriber that takes the place of another is refreshed at once');

done_testing();
