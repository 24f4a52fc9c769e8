# Subscribers that write, with a publisher that is restored or that only sends snapshots.
use strict;
use warnings FATAL => 'all';

use Replicate::Test;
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
note $hub->sql('SELECT last_error, hint FROM replicate.status');
$site->sql("UPDATE item SET note = 'since' WHERE id = 3");
$hub->call('reinitialize', 'back1');
agree(\@all, $notes, 'site old since new', 'starting over loses none of them');

done_testing;
