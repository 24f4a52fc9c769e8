# Pulling through a remote distributor that serves two publishers.
use strict;
use warnings FATAL => 'all';

use Replicate::Pull;
use Replicate::Test;
use Test::More;

my $publisher = start_publisher();
my $distributor = start_puller('distributor', 'replicate.dedicated_agents = 0');
my $subscriber = start_puller();
my ($pub, $sub) = pull_pair($publisher, $subscriber, 'sales');
my ($other, $hub) = pull_pair($publisher, $distributor, 'stock', 'CREATE TABLE part (id int)');

for my $db ($pub, $other)
{
	$db->publish;
	$hub->call('add_publisher', $db->{name}, $db->dsn);
}
$hub->sql(
	"CREATE ROLE branch LOGIN; SELECT replicate.grant_publication('p', 'branch', publisher => 'sales')"
);
my $dsn = $hub->dsn . ' user=branch';

fails_with($sub, pull_call($dsn), qr/several publishers/,
	qr/publisher_dsn/, 'a name that is in use twice');
fails_with(
	$sub,
	pull_call($dsn, publisher_dsn => $other->dsn),
	qr/permission denied/,
	qr/publisher => 'stock'/,
	"a grant is for one publisher's publication");
fails_with($sub, pull_call($pub), qr/has a remote distributor/,
	qr/\S/, 'the publisher has no queue');

# The role that asks the publisher who it is needs no rights there.
$pub->sql('CREATE ROLE branch LOGIN');
pull($sub, $dsn, publisher_dsn => $pub->dsn . ' user=branch');
$pub->sql("ALTER TABLE item ADD size int; INSERT INTO item VALUES (4, 'four', 4)");
pulls_all($pub, $sub, 'rows and DDL arrive');

$sub->sql('DELETE FROM item WHERE id = 1');
is($sub->sql("SELECT missing FROM replicate.validate('s', '{item}')"), 1, 'validate');
is($sub->sql("SELECT inserted FROM replicate.resync('s')"), 1, 'resync');

my $lock = $sub->session('BEGIN; LOCK item');
my $validation = $sub->start_sql("SELECT replicate.validate('s')");
$sub->blocked_pid;
configure($distributor, 'replicate.link_timeout', '3 s');
is($pub->error('ALTER TABLE item DROP size'), '', 'DDL gets past a comparison that hangs');
configure($distributor, 'replicate.link_timeout');
ok($distributor->wait_for_log(qr/held up a statement/), 'since the link is ended for it');
$validation->finish;
$lock->quit;

crash($distributor);
$pub->sql('DELETE FROM item WHERE id = 2');
pulls_all($pub, $sub, 'delivery goes on after a crash of the distributor');

$sub->call('drop_subscription', 's');
$sub->sql("UPDATE item SET note = 'trusted' WHERE id = 1");
pull($sub, $dsn, publisher_dsn => $pub->dsn, init => 'nosync', verify => 'false');
is($sub->sql('SELECT note FROM item WHERE id = 1'),
	'trusted', 'verify => false takes the rows as they are');

# A scheduled run takes more than one batch, and all that is queued if the publisher is down.
for my $is_down (0, 1)
{
	$hub->sql("SELECT replicate.alter_subscription('s', schedule => '1 day')");
	$sub->call('synchronize', 's');
	wait_for_reason($hub, qr/its schedule/);
	$pub->sql(
		"INSERT INTO item SELECT max(id) + generate_series(1, 3000), repeat('x', 1000) FROM item;"
		  x 8);
	my $rows = $pub->sql('SELECT count(*) FROM item');
	$hub->wait_for('SELECT pending_transactions = 8 FROM replicate.status');
	$publisher->stop if $is_down;

	$hub->sql("UPDATE replicate.subscription_state SET ran_at = ran_at - interval '1 day'");
	$sub->call('resume_subscription', 's');
	wait_for_reason($hub, qr/its schedule/);
	is($sub->sql('SELECT count(*) FROM item'),
		$rows,
		'a run delivers the whole backlog' . ($is_down ? ' of a publisher that is down' : ''));
}

done_testing();
