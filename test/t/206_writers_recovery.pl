# Nodes that write, and that get only snapshots, are away for long, or are restored.
use strict;
use warnings FATAL => 'all';

use Replicate::Test;
use Replicate::Wait 'wait_until';
use Replicate::Writers;
use Test::More;

my ($publisher, $subscriber) = map { start_publisher($_) } qw(publisher subscriber);
my $schema =
  "CREATE TABLE item (id serial PRIMARY KEY, note text); INSERT INTO item (note) SELECT 'old' FROM generate_series(1, 3)";
my $notes = "SELECT string_agg(note, ' ' ORDER BY id) FROM item";
my @site = ([ $subscriber, updates => 'queued' ]);

my @all = my ($hub, $site) =
  hub_and_sites($publisher, 'shot', $schema, { kind => 'snapshot' }, @site);
$hub->sql("UPDATE item SET note = 'hub' WHERE id < 3");
$site->sql("UPDATE item SET note = 'site' WHERE id > 1; INSERT INTO item (note) VALUES ('new')");
$hub->wait_for($notes, 'hub hub site new');
is( $site->sql($notes),
	'old site site new',
	'the subscriber of a snapshot sends its changes between refreshes');
$site->call('pause_subscription', 'shot1_upload');
$site->sql("INSERT INTO item (note) VALUES ('late')");
my $refresh = $hub->start_sql("SELECT replicate.synchronize('shot1')");
$site->wait_for(
	"SELECT count(*) > 0 FROM pg_stat_activity WHERE query ~ 'replicate.flush_node' AND pid <> pg_backend_pid() AND state = 'active'"
);
$site->call('resume_subscription', 'shot1_upload');
$refresh->finish;
agree(\@all, $notes, 'hub hub site new late', 'a refresh waits for them, and brings the outcome');
$site->sql("UPDATE item SET note = 'last' WHERE id = 3");
$hub->sql("SELECT replicate.alter_subscription('shot1', updates => 'none')");
$hub->sync('shot1');
agree(
	\@all,
	"$notes; SELECT count(*) FROM replicate.nodes",
	"hub hub last new late\n0",
	'it can stop writing');
retire(@all);

@all = ($hub, $site) = hub_and_sites($publisher, 'back', $schema, {}, @site);
$publisher->backup('early');
$site->sql("UPDATE item SET note = 'site' WHERE id = 1; INSERT INTO item (note) VALUES ('new')");
$hub->sql("UPDATE item SET note = 'lost' WHERE id = 2");
agree(\@all, $notes, 'site lost old new', 'before the publisher is restored');
restore($publisher, 'early');
$hub->wait_for($notes, 'site old old new');
pass('a restored publisher is sent the subscriber\'s changes again');
$hub->wait_for("SELECT state = 'stopped' FROM replicate.status");
$site->sql("UPDATE item SET note = 'since' WHERE id = 3");
$hub->call('reinitialize', 'back1');
agree(\@all, $notes, 'site old since new', 'starting over loses none of them');
retire(@all);

# The publisher forgets the range that it gave the first site, and gives it to the second.
my $use_up = "SELECT setval('item_id_seq', high - 5) FROM replicate.ranges";
my $range = q{SELECT int8range(low, high, '[]') FROM replicate.ranges};
@all = ($hub, $site, my $other) =
  hub_and_sites($publisher, 'twice', $schema, {}, @site, @site);
$publisher->backup('before_renewal');
my $first_range = $site->sql($range);
$site->sql($use_up);
wait_until('a new range', sub { settle($hub); $site->sql($range) ne $first_range });
$hub->sql("UPDATE item SET note = 'lost'");
settle($hub);
my $forgotten = $site->sql($range);
restore($publisher, 'before_renewal');
$hub->wait_for("SELECT every(state = 'stopped') FROM replicate.status");
$other->sql($use_up);
$hub->call('reinitialize', 'twice2');
$other->wait_for("SELECT ($range) && '$forgotten'");
$hub->call('reinitialize', 'twice1');
wait_until('the sites to have different ranges',
	sub { settle($hub); $site->sql("SELECT ($range) && '" . $other->sql($range) . "'") eq 'f' });
$_->sql("INSERT INTO item (note) VALUES ('new')") for @all;
agree(
	\@all, "SELECT count(*) FROM item WHERE note = 'new'",
	3, 'a range that a restored publisher has given twice is replaced');
retire(@all);

@all = ($hub, $site) =
  hub_and_sites($publisher, 'away', $schema, { max_retention => '1 s' }, @site);
$hub->call('pause_subscription', 'away1');
$site->sql("UPDATE item SET note = 'site' WHERE id = 1");
$hub->sql("UPDATE item SET note = 'hub' WHERE id = 2");
$hub->wait_for('SELECT expired_at IS NOT NULL FROM replicate.retention');
$hub->call('resume_subscription', 'away1');
agree(\@all, $notes, 'site hub old',
	'a subscription expires, but not what its subscriber has to send');

my @peers = mesh('peer', $schema, $publisher, $subscriber, $publisher);
$subscriber->backup('early_too');
$_->sql("INSERT INTO item (note) VALUES ('new')") for $site, $peers[1];
settle($hub, @peers);
restore($subscriber, 'early_too');
$_->wait_for("SELECT every(state = 'stopped' AND hint ~ 'nosync') FROM replicate.status")
  for @all, $peers[1];
pass('a restored subscriber and a restored peer stop, and say how to join again');

$hub->call('drop_subscription', 'away1');
$site->wait_for('SELECT count(*) FROM replicate.subscriptions', 0);
$hub->subscribe($site, name => 'away1', init => 'nosync', updates => 'queued');
$peers[0]->sql("SELECT replicate.drop_peer('p', 'peer2', force => true)");
$peers[0]->sql(add_peer_call($peers[1], init => 'nosync'));
settle($hub, $peers[0]);
$_->sql("INSERT INTO item (note) VALUES ('new')") for $site, $peers[1];
agree($_, 'SELECT count(*) FROM item', 5, "$_->[1]{name} is back, with a new range")
  for \@all, \@peers;

$subscriber->stop;
$peers[0]->sql("SELECT replicate.drop_peer('p', 'peer2', force => true)");
$subscriber->start;
$peers[1]->sql("SELECT replicate.drop_peer('p', '$_', force => true)") for qw(peer1 peer3);
$peers[1]->call('drop_publication', 'p');
$peers[2]->sql('DELETE FROM item');
agree(
	[ @peers[ 0, 2 ] ],
	'SELECT count(*) FROM item',
	0, 'a peer that was dropped while away cannot part the others');

done_testing;
