# What pg_monitor can see, and the files of docs/monitoring with the real exporter.
use strict;
use warnings FATAL => 'all';

use HTTP::Tiny;
use IPC::Run;
use PostgreSQL::Test::Cluster;
use PostgreSQL::Test::Utils;
use Replicate::Backlog;
use Replicate::Test;
use Test::More;

my $publisher = start_publisher('publisher', "listen_addresses = '127.0.0.1'");
my $subscriber = start_subscriber();
my ($pub, $sub) = database_pair($publisher, $subscriber, 'watched');

$pub->sql('CREATE ROLE prometheus LOGIN IN ROLE pg_monitor; CREATE ROLE nobody');
$pub->publish;

# The exporter runs on the shipped file, but for its connection and its pace.
my $config = PostgreSQL::Test::Utils::tempdir() . '/exporter.yml';
my $url = 'postgres://prometheus@127.0.0.1:' . $publisher->port . '/watched?sslmode=disable';
my $address = '127.0.0.1:' . PostgreSQL::Test::Cluster::get_free_port();

append_to_file($config,
	slurp_file('docs/monitoring/prometheus-sql-exporter.yml') =~ s{postgres://\S+}{$url}r =~
	  s/interval: \S+/interval: 200ms/r);
my $exporter = do
{
	# Its driver refuses some of libpq's variables.
	local %ENV = (PATH => $ENV{PATH}, LOGLEVEL => 'warn');
	IPC::Run::start(
		[ 'prometheus-sql-exporter', '-config.file', $config, '-web.listen-address', $address ],
		'<', '/dev/null', '>&', "$config.log");
};
END { local $? = 0; $exporter->kill_kill if $exporter; }

my $http = HTTP::Tiny->new(proxy => undef, http_proxy => undef, https_proxy => undef);

# The values of the series that a selector such as 'name{label="value"}' matches.
sub sample
{
	my ($selector) = @_;
	my ($name, @labels) = $selector =~ /(\w+(?:="[^"]*")?)/g;
	my @lines = grep { /^$name\{/ } split /\n/, $http->get("http://$address/metrics")->{content};

	for my $label (@labels)
	{
		@lines = grep { /[{,]\Q$label\E/ } @lines;
	}
	return join ' ', map { /(\S+)$/ } @lines;
}

sub exports
{
	my ($selector, $pattern, $test_name) = @_;
	local $Test::Builder::Level = $Test::Builder::Level + 1;

	return ok(
		wait_until(
			sub { "$selector, which is: " . sample($selector) },
			sub { sample($selector) =~ /^(?:$pattern)$/ }),
		$test_name);
}

sub as_monitor
{
	my ($query) = @_;
	return "SET SESSION AUTHORIZATION prometheus; $query";
}

exports('sql_replicate_capture_state{state="capturing"}', 1, 'the exporter shows capture');
$pub->subscribe($sub->dsn . ' password=secret');
$pub->sync;
exports('sql_replicate_subscription_state{subscription="s",state="replicating"}',
	1, 'a healthy subscription');
exports('sql_replicate_subscription{col="lag_seconds"}', 0, 'and its lag');

my @selectors = slurp_file('docs/monitoring/alerts.yml') =~ /\b(sql_\w+\{.*?\})/g;
ok(@selectors, 'there are alert rules');
exports($_, '.+', "a rule's series exists: $_") for @selectors;

$sub->sql("ALTER TABLE item ADD CHECK (note <> 'secret')");
$pub->pause_subscription;
my @lsns = enqueue($pub, "UPDATE item SET note = 'secret' WHERE id = 1", 'DELETE FROM item');
$pub->call('skip_transaction', 's', $lsns[1]);
$pub->call('resume_subscription', 's');
$pub->wait_for_state('stopped');
exports('sql_replicate_subscription_state{state="stopped"}', 1, 'a stop');
exports('sql_replicate_subscription_state{state="replicating"}', 0, 'in place of the old state');
exports('sql_replicate_subscription{col="pending_commands"}', 1, 'the backlog');
exports('sql_replicate_subscription{col="lag_seconds"}', '[\d.]*[1-9]\d*', 'its age');
exports('sql_replicate_subscription{col="skipped"}', 1, 'an open skip');

for my $view (
	qw(status capture_status progress history skipped_transactions publications articles
	subscriptions))
{
	my $query = "SELECT * FROM replicate.$view";

	unlike($pub->sql(as_monitor($query)), qr/secret/, "pg_monitor reads $view, without secrets");
	like($pub->error("SET ROLE nobody; $query"), qr/permission denied/, 'other roles do not');
}
my $error = 'SELECT state, error_table, error_key, last_error FROM replicate.status';
like($pub->sql($error), qr/\{"id": 1\}.*secret/s, 'a superuser sees the row in an error');
like(
	$pub->sql(as_monitor($error)),
	qr/^stopped\|public\.item\|\|.*withheld/,
	'pg_monitor sees the table, but neither key nor text');

my @closed = (
	'conflicts', "browse_commands('$lsns[0]')", "skip_transaction('s', '$lsns[0]')",
	"apply_skipped('s')",
	qw(queue_0 event_log subscription_settings subscription_state delivery_state));
like($pub->error(as_monitor("SELECT * FROM replicate.$_")), qr/permission denied/, "$_ is closed")
  for @closed;

$subscriber->stop;
$pub->call('resume_subscription', 's');
$pub->wait_for_state('retrying');
like($pub->sql(as_monitor($error)), qr/connect/, 'an error that quotes no row is shown');

$pub->call('drop_subscription', 's');
exports('sql_replicate_subscription', '', "a dropped subscription's series go");
unlike(slurp_file("$config.log"), qr/"level":"(warn|error)"/, 'the exporter had no complaint');

$publisher->stop;
exports('sql_exporter_last_scrape_failed{query="replicate_capture"}', 1, 'a dead publisher shows');

done_testing();
