package flatgrad.conformance;

import java.io.IOException;
import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.List;
import java.util.zip.ZipFile;
import org.deeplearning4j.nn.api.Model;
import org.deeplearning4j.nn.conf.ComputationGraphConfiguration;
import org.deeplearning4j.nn.conf.MultiLayerConfiguration;
import org.deeplearning4j.nn.graph.ComputationGraph;
import org.deeplearning4j.nn.multilayer.MultiLayerNetwork;
import org.deeplearning4j.optimize.listeners.CollectScoresListener;
import org.deeplearning4j.util.ModelSerializer;
import org.nd4j.linalg.api.ndarray.INDArray;
import org.nd4j.linalg.dataset.DataSet;
import org.nd4j.linalg.dataset.MultiDataSet;
import org.nd4j.linalg.factory.Nd4j;

/** One interface to DL4J's two kinds of network. */
public final class Net {
    private final Model model;

    public Net(MultiLayerConfiguration configuration) {
        this(new MultiLayerNetwork(configuration));
        model.init();
    }

    public Net(ComputationGraphConfiguration configuration) {
        this(new ComputationGraph(configuration));
        model.init();
    }

    public Net(Model model) {
        this.model = model;
    }

    public static Net load(String path) throws IOException {
        try (var zip = new ZipFile(path)) {
            byte[] json = zip.getInputStream(zip.getEntry("configuration.json")).readAllBytes();
            return new String(json, StandardCharsets.UTF_8).contains("\"networkInputs\"")
                    ? new Net(ModelSerializer.restoreComputationGraph(path))
                    : new Net(ModelSerializer.restoreMultiLayerNetwork(path));
        }
    }

    public Model model() {
        return model;
    }

    public INDArray updaterState() {
        return model instanceof MultiLayerNetwork chain ? chain.updaterState() : graph().updaterState();
    }

    public INDArray[] predict(INDArray[] features, INDArray[] masks) {
        useTypeOf(features[0]);
        if (model instanceof MultiLayerNetwork chain) {
            return new INDArray[] {chain.output(features[0], false, first(masks), null)};
        }
        return graph().output(false, features, masks, null);
    }

    /** The score, and the gradient summed over the batch. */
    public List<Object> gradients(MultiDataSet batch) {
        useTypeOf(batch.getFeatures(0));
        if (model instanceof MultiLayerNetwork chain) {
            chain.setInput(batch.getFeatures(0));
            chain.setLabels(batch.getLabels(0));
            chain.setLayerMaskArrays(first(batch.getFeaturesMaskArrays()), first(batch.getLabelsMaskArrays()));
            chain.computeGradientAndScore();
            chain.clearLayerMaskArrays();
        } else {
            graph().setInputs(batch.getFeatures());
            graph().setLabels(batch.getLabels());
            graph().setLayerMaskArrays(batch.getFeaturesMaskArrays(), batch.getLabelsMaskArrays());
            graph().computeGradientAndScore();
            graph().clearLayerMaskArrays();
        }
        return List.of(model.score(), model.getGradientsViewArray());
    }

    /** Makes one pass over the batches, counts an epoch, and returns the score of every update. */
    public List<Double> fitEpoch(MultiDataSet[] batches) {
        useTypeOf(batches[0].getFeatures(0));
        var scores = new CollectScoresListener(1);
        model.setListeners(scores);
        for (MultiDataSet batch : batches) fit(batch);
        model.setListeners();
        if (model instanceof MultiLayerNetwork chain) chain.incrementEpochCount();
        else graph().incrementEpochCount();
        return new ArrayList<>(scores.getListScore());
    }

    /** The mean seconds of a training step, going round the batches. Call it once before to warm the JVM up. */
    public double timeSteps(MultiDataSet[] batches, int steps) {
        useTypeOf(batches[0].getFeatures(0));
        long start = System.nanoTime();
        for (int step = 0; step < steps; step++) fit(batches[step % batches.length]);
        return (System.nanoTime() - start) * 1e-9 / steps;
    }

    private void fit(MultiDataSet batch) {
        if (model instanceof MultiLayerNetwork chain) {
            INDArray mask = first(batch.getFeaturesMaskArrays());
            chain.fit(new DataSet(batch.getFeatures(0), batch.getLabels(0), mask, first(batch.getLabelsMaskArrays())));
        } else {
            graph().fit(batch);
        }
    }

    /** Some layers and losses make their arrays in ND4J's default type, whatever the network's is. */
    private static void useTypeOf(INDArray array) {
        Nd4j.setDefaultDataTypes(array.dataType(), array.dataType());
    }

    private ComputationGraph graph() {
        return (ComputationGraph) model;
    }

    private static INDArray first(INDArray[] arrays) {
        return arrays == null ? null : arrays[0];
    }
}
