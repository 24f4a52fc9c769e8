# A transaction and a value that are far larger than any buffer.
use strict;
use warnings FATAL => 'all';

use List::Util qw(max);
use PostgreSQL::Test::Utils;
use Replicate::Test;
use Test::More;

my @settings = ('max_wal_size = 4GB', 'autovacuum = off');
my $subscriber = start_subscriber('subscriber', @settings);
my ($pub, $sub) = replicated_pair(
	start_publisher('publisher', @settings), $subscriber, 'large', q{
	CREATE TABLE item (id int PRIMARY KEY, note text);
	ALTER TABLE item ALTER note SET STORAGE EXTERNAL;
});

sub megabytes
{
	my ($pid, $measure) = @_;
	my ($kilobytes) = slurp_file("/proc/$pid/status") =~ /^$measure:\s*(\d+) kB/m;

	return $kilobytes / 1024;
}

my %peak = map { $_ => 0 } $pub->worker_pids;
my $client =
  $pub->start_sql("INSERT INTO item SELECT g, lpad(g::text, 40) FROM generate_series(1, 6200000) g",
	$pub->sync_call);
wait_until(
	'6.2 million rows',
	sub {
		$peak{$_} = max($peak{$_}, megabytes($_, 'RssAnon')) for keys %peak;
		$client->reap_nb;
		!$client->pumpable;
	});
converges($pub, $sub, 'one transaction of 6.2 million rows');
note 'peak private memory in MB: ', join ' ', map { int } @peak{ $pub->worker_pids };
cmp_ok(max(values %peak), '<', 256, "no worker's private memory passes 256 MB");

# The updates are small, and fold into one batch; the value that they leave alone is not.
my $agent = $pub->worker_pid('agent');
$pub->sql(
	q{
	TRUNCATE item;
	BEGIN;
	INSERT INTO item VALUES (1, repeat('x', 500000));
	DO $$ BEGIN FOR i IN 1..1000 LOOP UPDATE item SET id = id; END LOOP; END $$;
	COMMIT;
});
converges($pub, $sub, 'a thousand updates of a wide row');
cmp_ok(megabytes($agent, 'VmHWM'), '<', 256, 'do not take a copy of it each');

# The repeated part is longer than any compressor's window.
$pub->sql(
	"TRUNCATE item;
	 INSERT INTO item SELECT 1, repeat(string_agg(md5(g::text), ''), 200)
	   FROM generate_series(1, 32768) g;
	 UPDATE item SET id = 2");
converges($pub, $sub, 'one value of 200 MB');

my $late = Replicate::Database->create($subscriber, 'late');
$pub->subscribe($late, name => 'late');
converges($pub, $late, 'also in a first copy', subscription => 'late');

done_testing();
