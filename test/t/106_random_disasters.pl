# Restores, crashes, lost slots and DDL in random order, each before the last has been mended.

use strict;
use warnings FATAL => 'all';

use Replicate::Disaster;
use Replicate::Drift;
use Replicate::Test;
use Test::More;

my $publisher = start_publisher('publisher', 'replicate.queue_history_size = 0');
my $subscriber = start_subscriber();
my ($pub, $sub) = bank_pair($publisher, $subscriber, 'bank');
my $load = start_load($pub);

my ($backups, $names) = (0, 0);

my %disasters = (
	'back up' => sub { $subscriber->backup('backup' . $backups++) },
	'restore' => sub { restore($subscriber, 'backup' . int rand $backups) },
	'crash the subscriber' => sub { crash($subscriber) },
	'crash the publisher' => sub {
		crash($publisher);
		$pub->stop_pgbench($load);
		$load = start_load($pub);
	},
	'lose the slot' => sub {
		$pub->backlog($pub->slot_query('pg_drop_replication_slot(slot_name)'));
	},
	'trim the queue' => sub { fill_queue($pub, 1) },
	'add a column' =>
	  sub { $pub->sql('ALTER TABLE branch ADD c' . ++$names . " int DEFAULT $names") },
	'add a table' => sub {
		$pub->sql(
				'CREATE TABLE t'
			  . ++$names
			  . " (id serial PRIMARY KEY, account int REFERENCES account);
		           INSERT INTO t$names (account) VALUES (1)");
	},
	'reinitialize' => sub { $pub->call('reinitialize', 's') });
my @kinds = sort keys %disasters;

seed_random();
$disasters{'back up'}->();
for my $round (1 .. 3)
{
	my @chosen = map { $kinds[ rand @kinds ] } 1 .. 6;

	note join ', ', @chosen;
	for my $kind (@chosen)
	{
		$disasters{$kind}->();
		more_rows($pub);
	}
	$pub->stop_pgbench($load);
	is_mended($pub, $sub, "round $round");
	$load = start_load($pub);
}
$pub->stop_pgbench($load);

done_testing();
