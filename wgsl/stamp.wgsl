// Ends every submission. A driver can abort work without a word, and on Metal the copies before a pass are a command
// buffer of their own. So those copies bring a new serial number, and the host checks the sum of all.

#import lib/step
#import lib/results

@compute @workgroup_size(1)
fn main() {
    results.proof += batch.serial;
}
